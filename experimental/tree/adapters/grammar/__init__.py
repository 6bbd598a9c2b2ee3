"""Trees travel from the worker to the scheduler's grammars, and masks travel back."""
