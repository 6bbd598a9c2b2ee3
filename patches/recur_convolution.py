"""An experiment may compute a short convolution layer."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/mamba/short_conv.py",
    anchor="        # ShortConvAttentionMetadata contains metadata necessary for the\n",
    where="before",
    insert="if graft_hooks.recur(self, hidden_states, output):\n    return",
)
