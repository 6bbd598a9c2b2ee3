"""Some kinds of drafter fit their adapter only with some configs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.v1.worker.gpu.spec_decode.dspine.config import DSpineSpeculatorConfig

from graft.errors import GraftError

from ..layers.recurrent.config import is_recurrent

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig

# Other DSpark models have a head with a state, or sample in kernels of their own.
_DSPARK_MODELS = ("Qwen3DSparkModel", "Gemma4DSparkModel")


def why_unfit(spec: SpeculativeConfig) -> str | None:
    drafter = spec.draft_model_config
    if spec.method == "dspark" and drafter.architecture not in _DSPARK_MODELS:
        return f"the DSpark drafter {drafter.architecture}"
    if spec.method == "draft_model" and (drafter.use_mla or is_recurrent(drafter)):
        return f"a standalone drafter with {'MLA' if drafter.use_mla else 'recurrent layers'}"
    return None


def check_drafter(spec: SpeculativeConfig, depth: int) -> None:
    if isinstance(spec.speculator_config, DSpineSpeculatorConfig):
        config = spec.draft_model_config.hf_config
        block = config.dflash_config.get("block_size", getattr(config, "block_size", depth + 1))
        if block != depth + 1:
            raise GraftError(
                f"The DSpine drafter {spec.model} drafts {block - 1} tokens, and no other number. "
                f"Leave out --depth, and give a star at least {block - 1} nodes."
            )
