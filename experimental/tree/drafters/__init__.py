"""What proposes tokens: vLLM's drafters, extended to keep their runners-up, or none."""
