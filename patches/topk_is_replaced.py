"""Keep bfloat16 prefills from going straight to DeepSelect, around the topk_prefill patch."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/indexer_topk.py",
    anchor="        return (\n            self._prefill_deep_select\n",
    where="before",
    insert="if graft_hooks.topk_is_replaced(self):\n    return False",
)
