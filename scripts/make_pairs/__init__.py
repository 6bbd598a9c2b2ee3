"""Trains the tiny targets and DFlash drafters in tests/pairs, and computes their expected results.

It imports neither vLLM nor graft, so the results are an independent check on both.
"""
