"""Trains a target on text, and a drafter on what that target writes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from .corpus import windows
from .drafter import Drafter
from .target import Target

WINDOW = 160  # tokens: enough for a prompt, its output and one more block
BATCH = 8
TARGET_STEPS = 2000
DRAFTER_STEPS = 1500
BLOCKS = 8  # in each window
PROMPT = 24
# Of the drafter's text. Greedy text alone is a few loops, which a chain would learn by heart.
TEMPERATURES = (0.3, 0.5, 0.7, 1.0)
SAMPLES = 384  # at each temperature


def train_target(target: Target, text: Tensor) -> None:
    def loss() -> Tensor:
        tokens = windows(text, BATCH, WINDOW + 1)
        logits = target(tokens[:, :-1]).logits
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    _minimise(loss, target, TARGET_STEPS)


def distil_drafter(drafter: Drafter, target: Target, text: Tensor) -> None:
    samples = torch.cat(
        [
            target.generate(windows(text, SAMPLES, PROMPT), WINDOW - PROMPT, temperature)
            for temperature in TEMPERATURES
        ]
    )
    depths = torch.arange(drafter.block - 1)
    weights = (-depths / 5).softmax(0)  # a deep draft counts only if all before it were right

    def loss() -> Tensor:
        tokens = samples[torch.randint(len(samples), (BATCH,))]
        anchors = torch.randint(PROMPT // 2, WINDOW - drafter.block, (BLOCKS,))
        logits, states, _ = target(tokens)
        wanted = logits[:, anchors[:, None] + depths].softmax(-1)
        drafted = drafter(target, tokens, states, anchors).log_softmax(-1)
        return -((wanted * drafted).sum(-1) @ weights).mean()

    _minimise(loss, drafter, DRAFTER_STEPS)


def _minimise(loss: Callable[[], Tensor], model: nn.Module, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 8e-3, (0.9, 0.98), fused=True)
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
