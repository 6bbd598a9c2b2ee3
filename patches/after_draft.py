"""Experiments may change the drafts, once the drafter has run."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="""\
                draft_tokens = self.speculator.propose(
                    input_batch,
                    attn_metadata,
                    slot_mappings_by_layer,
                    spec_hidden_states,
                    aux_hidden_states,
                    num_sampled,
                    num_rejected,
                    self.req_states.last_sampled_tokens,
                    self.req_states.next_prefill_tokens,
                    self.sampler.sampling_states.draft_temperature.gpu,
                    self.sampler.sampling_states.seeds.gpu,
                    num_speculative_tokens=num_spec_tokens,
                    dp_sync_state=dp_sync_state,
                    mm_inputs=mm_inputs,
                )
""",
    where="after",
    insert="""\
draft_tokens = graft_hooks.after_draft(self, input_batch, num_sampled, draft_tokens)
""",
)
