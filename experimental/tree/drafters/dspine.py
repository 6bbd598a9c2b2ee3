"""Trees from DSpine, which scores its candidates under each possible parent as DFlash2 does.

Mirrors vllm.model_executor.models.qwen3_dspine.DSpineQwen3Model.__init__
Uses vllm.model_executor.models.qwen3_dspine.AdjacentCausalInjection
Uses vllm.model_executor.models.qwen3_dspine.DSpineQwen3Model
"""

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.dspine.speculator import DSpineSpeculator

from .dflash2 import DFlash2TreeSpeculator
from .fit import fit_drafter


class DSpineTreeSpeculator(DFlash2TreeSpeculator, DSpineSpeculator):
    def load_draft_model(self, *args: Any) -> torch.nn.Module:
        # Again, since vLLM has by now rewritten the config of a checkpoint in the authors' format.
        fit_drafter(self.engine_config.speculative_config, self.shape.depth)
        model: Any = super().load_draft_model(*args)
        model.model.injection.block_size = self.num_query_per_req  # it was built with N + 1
        return model
