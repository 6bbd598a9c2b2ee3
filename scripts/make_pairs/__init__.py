"""This package trains targets and DFlash drafters, and inflates them to a large model's shape.

It imports neither vLLM nor graft, so its expected results are an independent check on both.
"""
