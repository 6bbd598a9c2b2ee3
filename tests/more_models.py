"""More tiny random models: rarer drafters, and targets that take images."""

import functools
import json
from pathlib import Path

import transformers

from scripts.lib.shapes import write_config
from tests import image_models
from tests.family_models import FamilyModels
from tests.models import SHAPE, VOCABULARY

ONE_LAYER = SHAPE | {"num_hidden_layers": 1}
MARKOV = {"block_size": 3, "markov_rank": 16, "mask_token_id": 1, "target_layer_ids": [0, 1]}


class MoreModels(FamilyModels):
    """The drafters are configs with no weights."""

    @functools.cached_property
    def eagle1(self):
        config = transformers.LlamaConfig(**ONE_LAYER).to_dict()
        return write_config(self.folder / "first", config | {"architectures": ["LlamaForCausalLM"]})

    @functools.cached_property
    def bfloat16_dflash(self):
        """vLLM keeps it in bfloat16 beside a target in float16."""
        config = json.loads(Path(self.dflash, "config.json").read_text())
        return write_config(self.folder / "brain-float", config | {"dtype": "bfloat16"})

    @functools.cached_property
    def beam_dflash2(self):
        """Its layers take their block's size from the engine's number of drafts."""
        config = json.loads(Path(self.dflash2, "config.json").read_text())
        config |= {"architectures": ["DFlash2BeamDraftModel"], "is_causal": False}
        window = {"sliding_window": 512, "use_sliding_window": True}
        config["layer_types"] = ["sliding_attention"]
        config["dflash_config"] |= {"final_logit_softcapping": 30.0, "output_multiplier": 1.0}
        return write_config(self.folder / "beam", config | window)

    @functools.cached_property
    def wider_eagle(self):
        """Pads its vocabulary further than the dense model."""
        config = json.loads(Path(self.eagle3, "config.json").read_text())
        wider = dict.fromkeys(("vocab_size", "draft_vocab_size"), VOCABULARY + 4)
        return write_config(self.folder / "wider", config | wider)

    @functools.cached_property
    def windowed_dflash(self):
        return self._windowed_dflash(512)

    @functools.cached_property
    def short_windowed_dflash(self):
        return self._windowed_dflash(8)

    def _windowed_dflash(self, window):
        """A sliding and a full layer, so two KV groups."""
        config = json.loads(Path(self.dflash, "config.json").read_text())
        config |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
        config["dflash_config"]["swa_window_size"] = window
        return write_config(self.folder / f"window-{window}", config)

    @functools.cached_property
    def dspark(self):
        return self._dspark("markov")

    @functools.cached_property
    def pruned_dspark(self):
        """Has part of the vocabulary, biases only its best tokens, and drafts none at the root."""
        fewer = {"draft_vocab_size": VOCABULARY - 2, "dspark_draft_topk": 5}
        return self._dspark("pruned", **fewer, sample_from_anchor=False, block_size=4)

    def _dspark(self, name, **features):
        config = transformers.Qwen3Config(**ONE_LAYER).to_dict() | MARKOV | features
        return write_config(self.folder / name, config | {"architectures": ["Qwen3DSparkModel"]})

    @functools.cached_property
    def gemma4_dspark(self):
        """For `gemma4`."""
        features = {"layer_types": ["full_attention"], "attention_k_eq_v": True}
        heads = {"global_head_dim": 64, "num_global_key_value_heads": 1}
        config = transformers.Gemma4TextConfig(**ONE_LAYER, **features, **heads).to_dict() | MARKOV
        config |= {"architectures": ["Gemma4DSparkModel"], "vocab_size": image_models.VOCABULARY}
        return write_config(self.folder / "gemma-markov", config)

    @functools.cached_property
    def dspine(self):
        config = json.loads(Path(self.dflash, "config.json").read_text())
        sizes = {"transfer_dim": 16, "message_dim": 16, "transition_top_k": 4}
        config["dflash_config"] |= sizes | {"block_size": 4, "causal": True}
        config |= {"architectures": ["DSpineDraftModel"], "block_size": 4}
        return write_config(self.folder / "spine", config)

    @functools.cached_property
    def original_dspine(self):
        """In its authors' format, which vLLM rewrites as it starts."""
        config = json.loads(Path(self.dflash, "config.json").read_text())
        prefix = {
            "code_bridge": {"code_size": 16, "rank": 16, "eps": 1e-6},
            "terminal": False,
            "feature_writes": True,
            "feature_write_mode": "independent",
            "feature_layers": [1],
            "last_write_refine": {"kind": "exact_sender", "head_topk": 4},
        }
        config["dflash_config"] |= {f"selected_prefix_{name}": v for name, v in prefix.items()}
        config["dflash_config"]["draft_block_causal"] = True
        second = {"mode": "serial_table", "first_exact": 0, "head_topk": 4}
        config |= {"architectures": ["DSpineDraftModel"], "code_bridge_second_pass": second}
        return write_config(self.folder / "original-spine", config)

    @functools.cached_property
    def gemma3(self):
        return image_models.write_gemma3(self.folder / "gemma3")

    @functools.cached_property
    def gemma4(self):
        return image_models.write_gemma4(self.folder / "gemma4")

    @functools.cached_property
    def gemma4_unified(self):
        return image_models.write_gemma4(self.folder / "gemma4-unified", "Gemma4Unified")

    @functools.cached_property
    def for_gemmas(self):
        """A standalone drafter with their vocabulary."""
        shape = ONE_LAYER | {"vocab_size": image_models.VOCABULARY}
        return self._save("for-gemmas", transformers.Qwen3Config(**shape))

    @functools.cached_property
    def gemma4_assistant(self):
        """`assistant`, for `gemma4`."""
        config = json.loads(Path(self.assistant, "config.json").read_text())
        text = json.loads(Path(self.gemma4, "config.json").read_text())["text_config"]
        text |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 0}
        words = text["vocab_size"]
        config |= {"num_centroids": words // 2, "centroid_intermediate_top_k": words // 4}
        return write_config(self.folder / "image-query-only", config | {"text_config": text})
