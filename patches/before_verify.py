"""An experiment may withdraw drafts before the sampler verifies them."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/spec_decode/rejection_sampler.py",
    anchor="        chunk_logit_limit = get_max_chunk_logits(logits.shape[1])\n",
    where="before",
    insert="graft_hooks.before_verify(self.sampler, logits, draft_sampled)",
)
