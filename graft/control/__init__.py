"""The client and the engine share these formats of the control, status and trial files."""
