"""vLLM's engine writes the text from which a table of successors is made."""
