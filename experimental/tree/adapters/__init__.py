"""The adapters connect the trees to vLLM. No other folder of this experiment imports it."""
