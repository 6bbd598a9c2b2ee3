"""This module reads the training text, which is Python source, and trains its tokenizer."""

import json
import string
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

END, MASK = 0, 1
_SPECIAL = ["<|end|>", "<|mask|>"]


def read_sources(packages: tuple[str, ...]) -> list[str]:
    """The texts are those packages' modules, or else the standard library's, in ASCII."""
    paths = [] if packages else sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for package in packages:
        root = Path(str(distribution(package).locate_file(package)))
        paths += sorted(p for p in root.rglob("*.py") if "tests" not in p.relative_to(root).parts)
    return [path.read_text("ascii", errors="ignore") for path in paths]


def train_tokenizer(sources: list[str], vocabulary: int) -> Tokenizer:
    """A token for each character, and the most common merges within a word or an indentation."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n *| ?\w+| ?[^\w\s]+"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=_SPECIAL,
        initial_alphabet=list(string.printable),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sources, trainer)
    return tokenizer


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _SPECIAL[END]}
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def encode(tokenizer: Tokenizer, sources: list[str]) -> Tensor:
    texts = tokenizer.encode_batch_fast(sources)
    return torch.tensor([token for text in texts for token in (*text.ids, END)])


def windows(text: Tensor, count: int, length: int) -> Tensor:
    """[count, length], from random places."""
    return text[torch.randint(len(text) - length, (count, 1)) + torch.arange(length)]
