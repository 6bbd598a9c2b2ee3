"""With draft trees, the target verifies many continuations of a request in one forward pass.

step.py shows the whole step, and docs/design.md explains it. Only adapters/ imports vLLM.
"""

from .adapters.experiment import EXPERIMENT

__all__ = ["EXPERIMENT"]
