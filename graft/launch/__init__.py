"""What runs before the engine starts: `graft serve` and `graft check`."""
