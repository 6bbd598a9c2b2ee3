"""A drafter made for another model is refused at boot. vLLM would fail at the first request."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graft.errors import refuse_any

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# These read the target's hidden states. vLLM itself checks a standalone drafter's vocabulary.
_METHODS = ("dflash", "dspark", "eagle", "eagle3", "mtp")
_PADDING = 0.01  # by which two sizes of one vocabulary may differ


def check_pair(config: VllmConfig) -> None:
    spec, target = config.speculative_config, config.model_config
    if spec is None or spec.method not in _METHODS or spec.model == target.model:
        return
    from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

    drafter = spec.draft_model_config
    width = (
        getattr(drafter.hf_config, "target_hidden_size", None)
        or getattr(drafter.hf_config, "backbone_hidden_size", None)
        or drafter.get_hidden_size()
    )
    deepest = max(get_eagle3_aux_layers_from_config(spec) or [0])
    words = drafter.get_vocab_size()
    own_width, own_words = target.get_hidden_size(), target.get_vocab_size()
    own_layers = target.get_total_num_hidden_layers()
    # A model with several residual streams hands over all of them, side by side.
    mismatches = {
        f"it reads hidden states of {width} values, and the model's have {own_width}": (
            width not in (own_width, own_width * getattr(target.hf_text_config, "hc_mult", 1))
        ),
        f"it reads layer {deepest}, and the model has {own_layers}": deepest > own_layers,
        f"its vocabulary has {words} tokens, and the model's has {own_words}": (
            abs(words - own_words) > _PADDING * own_words
        ),
    }
    names = f"The drafter {spec.model} was not made for {target.model}"
    refuse_any(
        mismatches,
        names.replace("{", "{{").replace("}", "}}")
        + ": {}. Give --drafter one that was, or leave it out.",
    )
