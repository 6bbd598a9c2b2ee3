"""Drafts that are cut to fit a step skip vLLM's check that LoRA's buffers hold them all."""

from graft.patcher import Patch

PATCH = Patch(
    file="config/lora.py",
    anchor="        if scheduler_config.max_num_batched_tokens < (\n",
    where="before",
    insert="if graft_hooks.fits_lora(speculative_config):\n    return",
)
