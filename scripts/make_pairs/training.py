"""Trains a target on text, and a drafter on what that target writes."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from . import corpus
from .checkpoints import load, save
from .corpus import windows
from .drafter import Drafter
from .sizes import Size
from .target import Target

PROMPT = 24
# Of the drafter's text. Greedy text alone is a few loops, which a chain would learn by heart.
TEMPERATURES = (0.3, 0.5, 0.7, 1.0)


def train_pairs(folder: Path, size: Size, seed: int) -> None:
    """It writes folder/dense and folder/moe, and trains on torch's default device."""
    sources = corpus.read_sources(size.packages)
    tokenizer = corpus.train_tokenizer(sources, size.dense["vocab_size"])
    text = corpus.encode(tokenizer, sources)
    for name, config in size.targets.items():
        torch.manual_seed(seed)
        train_target(target := Target(config), text, size)
        save(target, folder / name / "target")
        corpus.save_tokenizer(tokenizer, folder / name / "target")

        torch.manual_seed(seed)
        rounded = load(Target, folder / name / "target")
        distil_drafter(drafter := Drafter(size.drafter), rounded, text, size)
        save(drafter, folder / name / "dflash")


def train_target(target: Target, text: Tensor, size: Size) -> None:
    def loss() -> Tensor:
        tokens = windows(text, size.batch, size.window + 1)
        logits = target(tokens[:, :-1]).logits
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    _minimise(loss, target, size.target_steps, size.learning_rate)


def distil_drafter(drafter: Drafter, target: Target, text: Tensor, size: Size) -> None:
    samples = torch.cat(
        [
            target.generate(windows(text, size.samples, PROMPT), size.window - PROMPT, temperature)
            for temperature in TEMPERATURES
        ]
    )
    depths = torch.arange(drafter.block - 1)
    weights = (-depths / 5).softmax(0)  # a deep draft counts only if all before it were right

    def loss() -> Tensor:
        tokens = samples[torch.randint(len(samples), (size.batch,))]
        anchors = torch.randint(PROMPT // 2, size.window - drafter.block, (size.blocks,))
        logits, states, _ = target(tokens)
        wanted = logits[:, anchors[:, None] + depths].softmax(-1)
        drafted = drafter(target, tokens, states, anchors).log_softmax(-1)
        return -((wanted * drafted).sum(-1) @ weights).mean()

    _minimise(loss, drafter, size.drafter_steps, size.learning_rate)


def _minimise(loss: Callable[[], Tensor], model: nn.Module, steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 50, 1, 2 * (1 - step / steps))
    )
    for _ in (progress := trange(steps, desc=type(model).__name__, mininterval=10)):
        optimizer.zero_grad()
        (value := loss()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=value.item(), refresh=False)
