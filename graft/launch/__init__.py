"""`graft serve` and `graft check` run before any engine starts."""
