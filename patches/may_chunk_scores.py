"""An experiment may keep Blackwell's indexer from scoring a decode step's rows in parts."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/sparse_attn_indexer.py",
    anchor="    chunk_decode = (\n        decode_budget > 0\n",
    where="before",
    insert="decode_budget = decode_budget if graft_hooks.may_chunk_scores() else 0",
)
