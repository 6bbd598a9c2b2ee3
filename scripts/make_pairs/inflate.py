"""This module writes a small dense pair as ordinary checkpoints of a large model's shape.

The large pair computes what the small one does, at the large one's cost. The trained layers are
widened. The other layers are random, and their outputs are too faint to change the residual.
"""

import json
import random
import shutil
import string
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from scripts.lib import shapes

from .checkpoints import read_weights, write_weights
from .layers import Config
from .widen import FAINT, Weights, copies, read, widen_layer


class Shape(NamedTuple):
    target: Config
    drafter: Config
    taps: list[int]  # the layers that the drafter reads. The trained layers go to the first ones.


_RECURRENT = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
SHAPES = {
    "dense": Shape(shapes.QWEN3_8B, shapes.QWEN3_8B_DFLASH, [1, 9, 17, 25, 33]),
    "hybrid": Shape(shapes.QWEN3_5_9B | _RECURRENT, shapes.QWEN3_5_9B_DFLASH, [3, 11, 19, 23, 27]),
    # With 32 of the 48 layers, the weights leave room for several servers on 80 GB.
    "moe": Shape(
        shapes.QWEN3_30B_A3B | {"num_hidden_layers": 32},
        shapes.QWEN3_30B_A3B_DFLASH,
        [1, 8, 15, 22, 29],
    ),
}
_INHERITED = ("bos_token_id", "eos_token_id", "hidden_act", "rms_norm_eps", "rope_parameters")
_OUTPUTS = ("o_proj.weight", "down_proj.weight", "out_proj.weight")  # which write the residual
_UNLIKELY = 16  # an added token's logit is this many times the mask token's, which is negative


class _Small(NamedTuple):
    config: Config
    weights: Weights

    @classmethod
    def load(cls, folder: Path) -> "_Small":
        return cls(json.loads((folder / "config.json").read_text()), read_weights(folder))

    def layer(self, index: int) -> Weights:
        start = f"layers.{index}."
        return {n.removeprefix(start): w for n, w in self.weights.items() if n.startswith(start)}

    def resized(self, shape: Config) -> Config:
        sizes = {name: value for name, value in shape.items() if name != "rope_theta"}
        return sizes | {name: self.config[name] for name in _INHERITED}


def misfit(pair: Path, shape: Shape) -> str | None:
    """The result says why the pair cannot take the shape, if it cannot."""
    for name, large in {"target": shape.target, "dflash": shape.drafter}.items():
        for file in ("config.json", "model.safetensors", *["tokenizer.json"] * (name == "target")):
            if not (pair / name / file).is_file():
                return f"it has no {name}/{file}"
        small = json.loads((pair / name / "config.json").read_text())
        if small.get("model_type") != "qwen3":
            return f"its {name} is not a dense Qwen3"
        if large["hidden_size"] % small["hidden_size"] or 64 % small["head_dim"]:
            return f"the hidden size or the head size of its {name} does not divide the shape's"
        if small["num_hidden_layers"] > len(shape.taps):
            return f"its {name} has more than {len(shape.taps)} layers"
    return None


def inflate(pair: Path, shape: Shape, out: Path) -> None:
    """It reads pair/target and pair/dflash, and writes the same two folders in `out`."""
    torch.manual_seed(0)
    target, drafter = (_Small.load(pair / name) for name in ("target", "dflash"))
    config = target.resized(shape.target)
    if _is_hybrid(config):
        config["rope_parameters"] = config["rope_parameters"] | {"partial_rotary_factor": 0.25}
        kinds = ["linear_attention"] * 3 + ["full_attention"]
        config["layer_types"] = kinds * (config["num_hidden_layers"] // len(kinds))
    mask = drafter.config["dflash_config"]["mask_token_id"]
    _write(out / "target", config, _target_parts(target, config, shape.taps, mask))
    shutil.copyfile(pair / "target/tokenizer_config.json", out / "target/tokenizer_config.json")
    _fill_tokenizer(pair / "target/tokenizer.json", out / "target", config["vocab_size"])

    config = drafter.resized(shape.drafter) | {
        "block_size": drafter.config["block_size"],
        "num_target_layers": config["num_hidden_layers"],
        "dflash_config": {"mask_token_id": mask, "target_layer_ids": shape.taps},
    }
    _write(out / "dflash", config, _drafter_parts(drafter, config))


def _target_parts(small: _Small, config: Config, taps: list[int], mask: int) -> Iterator[Weights]:
    hidden = copies(small.config["hidden_size"], config["hidden_size"])
    table = small.weights["embed_tokens.weight"]
    # Their logits differ, since vLLM's top-k takes a far slower path if thousands of them tie.
    scales = torch.linspace(_UNLIKELY, 4 * _UNLIKELY, config["vocab_size"] - len(table))
    table = torch.cat([table, scales[:, None].to(table) * table[mask]])
    yield {"model.embed_tokens.weight": table[:, hidden]}
    yield {"lm_head.weight": read(table, hidden)}
    yield {"model.norm.weight": small.weights["norm.weight"][hidden] - int(_is_hybrid(config))}
    dense = config | {"intermediate_size": config.get("moe_intermediate_size", 0)}
    for index, layer in enumerate(_layers(small, dense if _is_moe(config) else config, taps)):
        if _is_hybrid(config):
            layer = _as_hybrid(layer, config, config["layer_types"][index])
        if _is_moe(config):
            layer = _as_moe(layer, config)
        yield {f"model.layers.{index}.{name}": weight for name, weight in layer.items()}


def _drafter_parts(small: _Small, config: Config) -> Iterator[Weights]:
    hidden = copies(small.config["hidden_size"], config["hidden_size"])
    taps = small.config["dflash_config"]["target_layer_ids"]
    trained = dict(zip(taps, small.weights["fc.weight"][hidden].chunk(len(taps), 1), strict=True))
    blocks = [
        read(trained[tap], hidden) if tap in trained else _random(len(hidden), len(hidden)) * FAINT
        for tap in range(len(config["dflash_config"]["target_layer_ids"]))
    ]
    norms = {name: small.weights[name][hidden] for name in ("hidden_norm.weight", "norm.weight")}
    yield norms | {"fc.weight": torch.cat(blocks, 1)}
    for index, layer in enumerate(_layers(small, config, range(config["num_hidden_layers"]))):
        yield {f"layers.{index}.{name}": weight for name, weight in layer.items()}


def _layers(small: _Small, config: Config, places: Iterable[int]) -> Iterator[Weights]:
    trained = dict(zip(places, range(small.config["num_hidden_layers"]), strict=False))
    for index in range(config["num_hidden_layers"]):
        layer = widen_layer(small.layer(trained.get(index, 0)), small.config, config)
        yield layer if index in trained else _idle({n: w.shape for n, w in layer.items()})


def _idle(sizes: dict[str, tuple[int, ...] | torch.Size]) -> Weights:
    return {
        name: torch.ones(size)
        if "norm" in name
        else _random(*size) * (FAINT if name.endswith(_OUTPUTS) else 1)
        for name, size in sizes.items()
    }


def _random(*size: int) -> Tensor:
    return 0.02 * torch.randn(size)


def _is_hybrid(config: Config) -> bool:
    return "linear_num_key_heads" in config


def _is_moe(config: Config) -> bool:
    return "num_experts" in config


def _as_hybrid(layer: Weights, config: Config, kind: str) -> Weights:
    """Qwen3.5 adds one to its norms' weights, and multiplies attention by a sigmoid gate."""
    layer = {name: weight - 1 if "norm" in name else weight for name, weight in layer.items()}
    if kind == "full_attention":
        queries = layer["self_attn.q_proj.weight"].unflatten(0, (-1, config["head_dim"]))
        gates = FAINT * _random(*queries.shape)  # whose sigmoid is a half
        return layer | {
            "self_attn.q_proj.weight": torch.cat([queries, gates], 1).flatten(0, 1),
            "self_attn.o_proj.weight": 2 * layer["self_attn.o_proj.weight"],
        }
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = values + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    mixer = _idle(
        {
            "in_proj_qkv.weight": (channels, hidden),
            "in_proj_z.weight": (values, hidden),
            "in_proj_a.weight": (heads, hidden),
            "in_proj_b.weight": (heads, hidden),
            "conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
            "A_log": (heads,),
            "dt_bias": (heads,),
            "norm.weight": (config["linear_value_head_dim"],),
            "out_proj.weight": (hidden, values),
        }
    )
    others = {name: weight for name, weight in layer.items() if "self_attn" not in name}
    return others | {f"linear_attn.{name}": weight for name, weight in mixer.items()}


def _as_moe(layer: Weights, config: Config) -> Weights:
    """All experts are the same MLP. So the random router changes only which weights are read."""
    mixture = {"mlp.gate.weight": _random(config["num_experts"], config["hidden_size"])}
    for name, weight in layer.items():
        if part := name.partition("mlp.")[2]:
            mixture |= {f"mlp.experts.{n}.{part}": weight for n in range(config["num_experts"])}
        else:
            mixture[name] = weight
    return mixture


def _write(folder: Path, config: Config, parts: Iterable[Weights]) -> None:
    """Each part gets a file, so only one is in memory. The config comes last, and marks the end."""
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    for number, part in enumerate(parts):
        file = f"model-{number:03}.safetensors"
        write_weights(part, folder / file)
        files |= dict.fromkeys(part, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _fill_tokenizer(source: Path, folder: Path, size: int) -> None:
    """Added tokens get made-up words, since a grammar's mask is far slower if they have no text."""
    content, chance = json.loads(source.read_text("utf-8")), random.Random(0)
    splitter, words = Tokenizer.from_file(str(source)).pre_tokenizer, content["model"]["vocab"]
    while len(words) < size:
        letters = chance.choices(string.ascii_lowercase, k=chance.randrange(3, 10))
        spelt, _ = splitter.pre_tokenize_str(" " * chance.randrange(2) + "".join(letters))[0]
        words.setdefault(spelt, len(words))
    (folder / "tokenizer.json").write_text(json.dumps(content))
