"""An experiment's metadata builders may take more kinds of batch in a graph than vLLM's do."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="        attn_cg_support = attn_cg_support.narrow(*additional_attn_cg_support)\n",
    where="before",
    insert="attn_cg_support = graft_hooks.graph_support(self, attn_cg_support)",
)
