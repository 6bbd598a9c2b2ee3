"""These modules run inside vLLM."""
