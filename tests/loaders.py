"""Load formats for tests. Importing this registers them."""

import dataclasses

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype


class _FromDisk(DefaultModelLoader):
    def __init__(self, load_config):
        super().__init__(dataclasses.replace(load_config, load_format="auto"))


@register_model_loader("graft_own_way")
class OwnWay(_FromDisk):
    """Builds the model without `create_model`."""

    def load_model(self, vllm_config, model_config, prefix=""):
        device = torch.device(vllm_config.device_config.device)
        with set_default_torch_dtype(model_config.dtype):
            with device:
                model = initialize_model(vllm_config, prefix=prefix, model_config=model_config)
            self.load_weights(model, model_config)
            process_weights_after_loading(model, model_config, device)
        return model.eval()


@register_model_loader("graft_scaled_kv")
class ScaledKV(_FromDisk):
    """Gives scales other than 1, as a checkpoint made for an fp8 KV cache has."""

    def load_model(self, vllm_config, model_config, prefix=""):
        model = super().load_model(vllm_config, model_config, prefix)
        for layer in model.modules():
            if hasattr(layer, "_k_scale"):
                for name, scale in (("_q_scale", 0.5), ("_k_scale", 0.25), ("_v_scale", 2.0)):
                    getattr(layer, name).fill_(scale)
                    setattr(layer, f"{name}_float", scale)
        return model
