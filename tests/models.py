"""Tiny random models. With so few tokens, side branches are accepted often."""

import functools
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models

from graft import emulator
from scripts.lib.shapes import write_config

# On a GPU, vLLM warms up with token ids as high as the number of drafts.
VOCABULARY = 8 if emulator.requested() else 320
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


class Models:
    """Each property is the path of a model, written on first use."""

    def __init__(self, folder):
        self.folder = folder

    @functools.cached_property
    def dense(self):
        return self._save("dense", transformers.Qwen3Config(**SHAPE))

    @functools.cached_property
    def heads_of_128(self):
        return self._save("heads-of-128", transformers.Qwen3Config(**SHAPE | {"head_dim": 128}))

    @functools.cached_property
    def moe(self):
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        return self._save("moe", transformers.Qwen3MoeConfig(**SHAPE, **experts))

    @functools.cached_property
    def windowed(self):
        """A sliding and a full layer, so two KV groups, with soft caps."""
        features = {"sliding_window": 5, "attn_logit_softcapping": 4.0, "query_pre_attn_scalar": 32}
        shape = SHAPE | {"tie_word_embeddings": True, "initializer_range": 0.1, "hidden_size": 128}
        return self._save("windowed", transformers.Gemma2Config(**shape, **features))

    @functools.cached_property
    def shared_kv(self):
        return self._gemma4("shared-kv", VOCABULARY)

    @functools.cached_property
    def assisted(self):
        """The assistant's kernel needs a vocabulary that is a power of 2."""
        return self._gemma4("assisted", 8 if emulator.requested() else 512)

    def _gemma4(self, name, vocabulary):
        """Heads of 64 and 512. The last two layers read the KV of the first two."""
        features = {
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "sliding_window": 5,
            "head_dim": 64,
            "global_head_dim": 512,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
            "vocab_size": vocabulary,
        }
        config = transformers.Gemma4TextConfig(**SHAPE | features)
        return self._save(name, config, scale={"q_norm": 0.1})

    @functools.cached_property
    def assistant(self):
        """A config with no weights, of a drafter that reads the KV of `assisted`."""
        text = json.loads(Path(self.assisted, "config.json").read_text())
        text |= {"num_kv_shared_layers": 4, "vocab_size_per_layer_input": 0}
        config = {"model_type": "gemma4_assistant", "text_config": text, "backbone_hidden_size": 64}
        config["architectures"] = ["Gemma4AssistantForCausalLM"]
        config |= {"use_ordered_embeddings": True, "num_centroids": text["vocab_size"] // 2}
        config["centroid_intermediate_top_k"] = text["vocab_size"] // 4
        return write_config(self.folder / "query-only", config)

    @functools.cached_property
    def sinks(self):
        layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
        shape = SHAPE | {"hidden_size": 128, "attention_multiplier": 0.1}
        return self._save("sinks", transformers.GraniteSWAConfig(**shape, **layers), noise=0.05)

    @functools.cached_property
    def mrope(self):
        """A vision model, for text alone."""
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
        text = SHAPE | {"hidden_size": 128, "rope_parameters": rope}
        vision = {"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 1}
        config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
        return self._save("mrope", config, kind=transformers.AutoModelForImageTextToText)

    @functools.cached_property
    def lora(self):
        """An adapter for the dense model's queries and values."""
        torch.manual_seed(1)
        config = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
        weights = {
            f"base_model.model.model.layers.{layer}.self_attn.{name}.weight": torch.randn(size) / 6
            for layer in range(2)
            for module, width in (("q_proj", 128), ("v_proj", 64))
            for name, size in ((f"{module}.lora_A", (8, 64)), (f"{module}.lora_B", (width, 8)))
        }
        (path := self.folder / "adapter").mkdir()
        (path / "adapter_config.json").write_text(json.dumps(config))
        save_file(weights, path / "adapter_model.safetensors")
        return str(path)

    @functools.cached_property
    def json_tokenizer(self):
        _tokenizer('ab{}":g').save_pretrained(self.folder / "json")
        return str(self.folder / "json")

    @functools.cached_property
    def standalone(self):
        """The dense model with noise on its weights: often right, and often nearly right."""
        return self._save("standalone", transformers.Qwen3Config(**SHAPE), noise=0.03)

    @functools.cached_property
    def dflash(self):
        config = transformers.Qwen3Config(**SHAPE | {"num_hidden_layers": 1})
        path = self.folder / "block-drafter"
        self._save(path.name, config)
        weights = {
            name.removeprefix("model."): weight
            for name, weight in load_file(path / "model.safetensors").items()
            if "embed_tokens" not in name and "lm_head" not in name
        }
        weights["fc.weight"] = 0.15 * torch.randn(64, 128)
        weights["hidden_norm.weight"] = torch.ones(64)
        save_file(weights, path / "model.safetensors")
        extra = {
            "architectures": ["DFlashDraftModel"],
            "block_size": 5,
            "num_target_layers": 2,
            "dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 1]},
        }
        (path / "config.json").write_text(json.dumps(config.to_dict() | extra))
        return str(path)

    @functools.cached_property
    def moe_with_mtp(self):
        """Only the target's weights are saved."""
        experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        config = transformers.Glm4MoeConfig(**SHAPE, **experts, num_nextn_predict_layers=1)
        return self._save("moe-with-head", config)

    @functools.cached_property
    def three_layer_mtp(self):
        """An MTP layer for each of three depths, and no experts. Only the target's weights."""
        layers = {"layer_types": ["full_attention"] * 3, "mlp_layer_types": ["dense"] * 3}
        shape = SHAPE | {"num_hidden_layers": 3, "num_nextn_predict_layers": 3}
        config = transformers.ExaoneMoeConfig(**shape, **layers)
        return self._save("dense-with-three", config, noise=0.01)

    @functools.cached_property
    def dense_with_mtp(self):
        """Only the target's weights are saved."""
        config = transformers.Qwen2Config(
            **SHAPE | {"hidden_size": 128}, num_nextn_predict_layers=1
        )
        path = self._save("dense-with-head", config)
        return write_config(Path(path), config.to_dict() | {"architectures": ["MiMoForCausalLM"]})

    @functools.cached_property
    def dflash2(self):
        """A config with no weights."""
        config = json.loads(Path(self.dflash, "config.json").read_text())
        selector = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 16}
        config["dflash_config"] |= selector | {"selector_top_k": 4}
        return write_config(
            self.folder / "second", config | {"architectures": ["DFlash2DraftModel"]}
        )

    @functools.cached_property
    def eagle3(self):
        """A config with no weights."""
        config = transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": 1}).to_dict()
        config |= {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": VOCABULARY,
            "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        }
        return write_config(self.folder / "head", config)

    def _save(
        self, name, config, noise=0.0, scale=None, kind=transformers.AutoModelForCausalLM, **saving
    ):
        torch.manual_seed(0)
        model = kind.from_config(config)
        if config.tie_word_embeddings:  # or the model would only repeat its last token
            last_norm = getattr(model.model, "embedding_norm", None) or model.model.norm
            last_norm.weight.data = torch.randn(config.hidden_size) - 1
        for path, weight in model.named_parameters():
            weight.data *= (scale or {}).get(path.split(".")[-2], 1)
            weight.data += noise * torch.randn_like(weight)
        model.save_pretrained(self.folder / name, **saving)
        _tokenizer().save_pretrained(self.folder / name)
        return str(self.folder / name)


def _tokenizer(letters="abcdefg"):
    """One token for each letter, after one that ends the text."""
    pieces = ["<end>", *letters, *(f"<{i}>" for i in range(8, VOCABULARY))]
    ids = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, merges=[], unk_token="g"))
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<end>",
        chat_template=CHAT_TEMPLATE,
    )
