"""A replaced top-k turns off Blackwell's fused kernel, which leaves no scores to select from."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/kernels/attention/dsa/fused_mqa_topk.py",
    anchor="    return (\n        envs.VLLM_USE_FUSED_MQA_TOPK\n",
    where="before",
    insert="if not graft_hooks.may_fuse_topk():\n    return False",
)
