"""An experiment may do without the recurrent state that vLLM keeps for each draft."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/mamba/abstract.py",
    anchor="    return vllm_config.num_spec_tokens_for_verification\n",
    where="before",
    insert="if not graft_hooks.draft_states(vllm_config):\n    return 0",
)
