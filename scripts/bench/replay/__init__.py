"""The `replay` command counts tokens a step on models that are too large for the emulator."""
