"""DSpark and DSpine give trees only with some configs, which are checked before weights load."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.v1.worker.gpu.spec_decode.dspine.config import DSpineSpeculatorConfig

from graft.errors import GraftError

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig

# Other DSpark models have a head with a state, or sample in kernels of their own.
_DSPARK_MODELS = ("Qwen3DSparkModel", "Gemma4DSparkModel")


def check_drafter(spec: SpeculativeConfig, depth: int) -> None:
    if spec.method == "dspark" and spec.draft_model_config.architecture not in _DSPARK_MODELS:
        raise GraftError(
            f"Trees take DSpark drafters of the architectures {' and '.join(_DSPARK_MODELS)}, and "
            f"{spec.model} is a {spec.draft_model_config.architecture}. Leave out --tree to get a "
            "chain."
        )
    if isinstance(spec.speculator_config, DSpineSpeculatorConfig):
        config = spec.draft_model_config.hf_config
        block = config.dflash_config.get("block_size", getattr(config, "block_size", depth + 1))
        if block != depth + 1:
            raise GraftError(
                f"The DSpine drafter {spec.model} drafts {block - 1} tokens, and no other number. "
                f"Leave out --depth, and give a star at least {block - 1} nodes."
            )
