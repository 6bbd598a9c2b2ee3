"""Another name for graft.nvrtc."""

from graft.nvrtc import Kernel, compile_cubin

__all__ = ["Kernel", "compile_cubin"]
