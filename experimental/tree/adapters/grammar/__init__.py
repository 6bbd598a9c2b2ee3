"""These modules carry trees from the worker to the scheduler's grammars, and masks back."""
