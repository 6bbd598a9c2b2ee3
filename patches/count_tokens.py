"""Experiments see a step's drafts before its graph is picked, and may leave some rows out."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="        prefill_runs_as_decode_np = None\n",
    where="before",
    insert="num_toks = graft_hooks.count_tokens(self, num_reqs, num_toks, num_draft_tokens_np)",
)
