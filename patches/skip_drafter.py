"""A step with no drafts may end before the drafter, and before vLLM stores the empty drafts."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="""\
        if self.speculator is not None:
            assert self.sampler is not None
            if isinstance(self.speculator, DraftModelSpeculator):
""",
    where="before",
    insert="""\
if ec_connector_output is None and graft_hooks.skip_drafter(
    self, input_batch, slot_mappings_by_layer, aux_hidden_states
):
    return async_output
""",
)
