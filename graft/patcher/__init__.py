"""Rewrites an installed vLLM with the scripts in patches/, without importing it."""

from graft.patcher.patch import Patch

__all__ = ["Patch"]
