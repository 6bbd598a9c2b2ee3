"""Where the user named no attention backend, experiments may pick one that they support."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/attention/selector.py",
    anchor="    return _cached_get_attn_backend(\n",
    where="before",
    insert="""\
backend = graft_hooks.choose_attention(vllm_config, backend, attn_selector_config, num_heads)
""",
)
