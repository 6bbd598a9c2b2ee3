"""Experiments may adjust or refuse a configuration, before vLLM derives anything from it."""

from graft.patcher import Patch

PATCH = Patch(
    file="config/vllm.py",
    anchor="        self._resolve_specialized_decode_switch()\n",
    where="before",
    insert="graft_hooks.configure(self)",
)
