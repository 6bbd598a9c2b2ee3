"""In chunked attention, as in Llama 4, a token sees only the chunk that its position is in."""
