"""A replaced top-k keeps bfloat16 prefills from DeepSelect, which would bypass topk_prefill."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/indexer_topk.py",
    anchor="        return (\n            self._prefill_deep_select\n",
    where="before",
    insert="if graft_hooks.topk_is_replaced(self):\n    return False",
)
