"""Experiments may refuse a model once its layers exist, before its weights are fetched."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/model_loader/base_loader.py",
    anchor="        log_model_inspection(model)\n",
    where="after",
    insert="graft_hooks.check_model(vllm_config, model_config, model)",
)
