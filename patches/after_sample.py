"""Experiments get the sampled batch, before the output copy and the drafter read it."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="""\
        sampler_output, num_sampled, num_rejected = self.sample(
            hidden_states, input_batch, grammar_output
        )
""",
    where="after",
    insert="""\
graft_hooks.after_sample(self, input_batch, num_sampled, hidden_states, aux_hidden_states)
""",
)
