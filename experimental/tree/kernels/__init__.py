"""The kernels of trees. They import nothing from vLLM.

Each Triton launcher picks narrow tiles for a GPU, and wide ones for the interpreter, which pays per
program and not per element.
"""
