"""Where candidate tokens come from: vLLM's drafters, extended to keep their runners-up.

A speculator is vLLM's name for the object that runs a drafter.
"""
