"""graft: patches and experiments for a pinned vLLM."""
