"""Let an experiment shrink the GPU's buffer of grammar masks, before it is allocated."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/structured_outputs.py",
    anchor="        self.logits_indices = torch.zeros(\n",
    where="before",
    insert="max_num_logits = graft_hooks.mask_rows(max_num_logits)",
)
