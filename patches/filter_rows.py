"""An experiment may shrink the workspace of the top-k and top-p kernel, before it is reserved."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/sample/ops/topk_topp_sampler.py",
    anchor="    topk_topp_triton.reserve_workspace(device, rows, vocab_size)\n",
    where="before",
    insert="rows = graft_hooks.filter_rows(vllm_config, rows)",
)
