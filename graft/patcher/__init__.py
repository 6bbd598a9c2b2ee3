"""The patcher applies the scripts in patches/ to an installed vLLM, without importing it."""

from graft.patcher.patch import Patch

__all__ = ["Patch"]
