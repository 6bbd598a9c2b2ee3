"""The training text, which is the source of Python's standard library, and its tokenizer."""

import json
import string
import sysconfig
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

VOCABULARY = 256
END, MASK = 0, 1
_SPECIAL = ["<|end|>", "<|mask|>"]


def read_sources() -> list[str]:
    """The top-level modules, without their few characters that are not ASCII."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [path.read_text("ascii", errors="ignore") for path in paths]


def train_tokenizer(sources: list[str]) -> Tokenizer:
    """A token for each character, and the most common merges within a word or an indentation."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n *| ?\w+| ?[^\w\s]+"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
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
    return torch.tensor([token for text in sources for token in (*tokenizer.encode(text).ids, END)])


def windows(text: Tensor, count: int, length: int) -> Tensor:
    """[count, length], from random places."""
    return text[torch.randint(len(text) - length, (count, 1)) + torch.arange(length)]
