"""In sparse MLA, an indexer selects the tokens that each row attends to.

Attention itself needs no mask, and stays vLLM's. Each node only has to select among the context and
its own ancestors.
"""
