"""Tiny random Gemmas whose image tokens attend to each other in both directions."""

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from graft import emulator
from tests.models import SHAPE

VOCABULARY = 16 if emulator.requested() else 320
MARKS = {f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "image", "audio", "boa", "eoa")}
PIECES = ["<end>", "a", "b", "\t", *("\n" * n for n in (1, 2, 3, 4)), *MARKS.values(), "<|video|>"]
IMAGES_ONLY = {"limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0}}
TEXT = SHAPE | {
    "vocab_size": VOCABULARY,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 20,
    "tie_word_embeddings": True,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "patch_size": 4,
}


def write_gemma3(folder):
    """An image takes 16 tokens."""
    config = transformers.Gemma3Config(
        text_config=TEXT | {"query_pre_attn_scalar": 32},
        vision_config=VISION | {"image_size": 16, "vision_use_head": False},
        mm_tokens_per_image=16,
        **{f"{name}_token_index": PIECES.index(f"<{name}>") for name in ("boi", "eoi", "image")},
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, _tokenizer(), image_seq_length=16)
    path = _save(folder, config, processor)
    # As in the published checkpoints, which are what vLLM reads.
    weights = load_file(folder / "model.safetensors")
    renamed = {
        n.replace("vision_tower.", "vision_tower.vision_model."): w for n, w in weights.items()
    }
    save_file(renamed, folder / "model.safetensors")
    return path


def write_gemma4(folder, family="Gemma4"):
    """An image takes 64 tokens, which is more than the window."""
    heads = {"head_dim": 64, "global_head_dim": 128, "hidden_size_per_layer_input": 0}
    vision = VISION | {"num_key_value_heads": 1, "head_dim": 32, "default_output_length": 70}
    if family == "Gemma4Unified":
        vision = {
            "patch_size": 4,
            "mm_embed_dim": 32,
            "output_proj_dims": 32,
            "num_soft_tokens": 70,
        }
    config = getattr(transformers, f"{family}Config")(
        text_config=TEXT | heads | {"use_bidirectional_attention": "vision"},
        vision_config=vision,
        **{f"{name}_id": PIECES.index(mark) for name, mark in MARKS.items() if "eoa" not in name},
        eoa_token_index=PIECES.index("<eoa>"),
        video_token_id=PIECES.index("<|video|>"),
    )
    sizes = {"patch_size": 4, "max_soft_tokens": 70}
    processor = getattr(transformers, f"{family}Processor")(
        getattr(transformers, f"{family}AudioFeatureExtractor")(),
        getattr(transformers, f"{family}ImageProcessor")(**sizes),
        _tokenizer(),
        getattr(transformers, f"{family}VideoProcessor")(**sizes),
        image_seq_length=70,
    )
    return _save(folder, config, processor)


def image_prompts(model):
    """One of text, and two with a random image."""
    generator = np.random.default_rng(0)
    mark = PIECES.index("<boi>" if model.endswith("3") else "<image>")
    prompts = [{"prompt_token_ids": [1, 2, 2]}]
    for text in ([2, mark, 1, 1], [1, 1, 2, 1, 2, 2, mark, 2]):
        image = Image.fromarray(generator.integers(0, 256, (24, 24, 3), dtype=np.uint8))
        prompts.append({"prompt_token_ids": text, "multi_modal_data": {"image": image}})
    return prompts


def _save(folder, config, processor):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("language_model.norm.weight"):  # or it would only repeat its last token
            weight.data = 0.5 * torch.randn_like(weight) - int(config.model_type == "gemma3")
        elif "q_norm" in name and config.model_type != "gemma3":
            weight.data *= 0.1
        elif "mm_input_projection" in name:
            weight.data.normal_(0, 0.15)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def _tokenizer():
    pieces = [*PIECES, *(f"<{i}>" for i in range(len(PIECES), VOCABULARY))]
    ids = {piece: i for i, piece in enumerate(pieces)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(ids, merges=[("\n", "\n")], unk_token="a")),
        eos_token="<end>",
        pad_token="<end>",
        extra_special_tokens=MARKS,
    )
