"""These commands talk to a running server. They need neither torch nor vLLM."""
