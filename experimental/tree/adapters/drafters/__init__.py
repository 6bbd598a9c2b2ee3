"""vLLM's drafters are extended here to keep their runners-up, and to return them as candidates.

A speculator is vLLM's name for the object that runs a drafter.
"""
