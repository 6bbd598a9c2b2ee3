"""Gemma-4's assistant, with all K steps of every branch in one kernel launch."""
