"""An experiment may change the configuration from which a drafter's layers are built."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/model_loader/utils.py",
    anchor="    model_class = as_expert_substitution_model(model_class, model_config)\n",
    where="after",
    insert="vllm_config = graft_hooks.drafter_config(vllm_config, model_config)",
)
