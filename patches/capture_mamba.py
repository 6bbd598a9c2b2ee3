"""Experiments may capture graphs of Mamba layers for fewer drafts than the most."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/attention/backends/mamba_attn.py",
    anchor="        assert m.max_query_len == 1 + self.num_spec_tokens  # decode-only\n",
    where="before",
    insert="m = graft_hooks.capture_mamba(self.vllm_config, m, 1 + self.num_spec_tokens)",
)
