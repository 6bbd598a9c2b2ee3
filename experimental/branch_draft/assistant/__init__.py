"""Gemma-4's draft model, the assistant, runs all its steps and branches in one kernel launch.

The model is so small that launching its kernels one by one takes most of its time.
"""
