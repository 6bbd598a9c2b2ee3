"""The Triton kernels of trees. They import torch and triton only.

Each launcher picks narrow tiles for a GPU, and wide ones for the interpreter, which pays per
program and not per element.
"""
