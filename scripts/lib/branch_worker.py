"""A vLLM worker extension that times drafting, and checks branches against a stock drafter."""

import statistics
from typing import Any

import torch
from torch import Tensor

import scripts.lib.random_weights  # noqa: F401  (registers its load format)

_L2_BYTES = 256 << 20  # a real target's pass leaves nothing of the drafter in the cache
_HEAD_START = 8_000_000  # GPU cycles, in which the host queues all of the drafter's work


class BranchWorker:
    model_runner: Any

    def remember_stock(self) -> None:
        speculator = self.model_runner.speculator
        self.stock_propose = speculator.propose
        self.paths = {name: getattr(speculator, name, None) for name in ("launch", "race")}

    def take_path(self, path: str) -> None:
        """As --draft-path does at boot."""
        left_out = {"kernel": {"race": None}, "loop": {"launch": None}}.get(path, {})
        vars(self.model_runner.speculator).update(self.paths | left_out)

    def start_timing(self, requests: int) -> None:
        self.events: list[list[Any]] = []
        self.kernel_steps: list[int] = []
        speculator = self.model_runner.speculator
        filler = torch.empty(_L2_BYTES, dtype=torch.int8, device=speculator.device)

        def propose(batch: Any, *args: Any, **kwargs: Any) -> Tensor:
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            torch.cuda._sleep(_HEAD_START)
            filler.zero_()
            events[0].record()
            drafts = self.stock_propose(batch, *args, **kwargs)
            events[1].record()
            if batch.num_reqs == requests and not batch.has_prefill:
                self.events.append(events)
                self.kernel_steps.append(getattr(speculator, "steps", {}).get("kernel", 0))
            return drafts

        speculator.propose = propose

    def take_timing(self) -> dict[str, Any]:
        """Of the later half of the steps, by when the engine has picked its path."""
        torch.cuda.synchronize()
        half = len(self.events) // 2
        ms = statistics.median(start.elapsed_time(end) for start, end in self.events[half:])
        return {"ms": ms, "path": "kernel" if len(set(self.kernel_steps[half:])) > 1 else "loop"}

    def start_recording(self) -> None:
        """Keeps the drafts that follow each prompt."""
        self.found: list[Any] = []

        def propose(batch: Any, *args: Any, **kwargs: Any) -> Tensor:
            drafts = self.stock_propose(batch, *args, **kwargs)
            if batch.has_prefill:
                self.found.append(drafts[0].tolist())
            return drafts

        self.model_runner.speculator.propose = propose

    def start_following(self, branches: list[list[int]]) -> None:
        """Leads a stock drafter along the last branch, and keeps each token's gap to its own."""
        speculator, self.found = self.model_runner.speculator, []

        def sample_draft(hidden: Tensor, *others: Any) -> Tensor:
            step = len(self.found)
            ranked = [each[0] for each in branches] if step == 0 else [branches[-1][step]]
            self.found.append(_gap(speculator, hidden[:1], ranked))
            return torch.full([len(hidden)], ranked[-1], device=hidden.device)

        def propose(batch: Any, *args: Any, **kwargs: Any) -> Tensor:
            if batch.has_prefill:
                speculator.sample_draft, kwargs["is_profile"] = sample_draft, True  # so, no graphs
            drafts = self.stock_propose(batch, *args, **kwargs)
            vars(speculator).pop("sample_draft", None)
            return drafts

        speculator.propose = propose

    def take_found(self) -> list[Any]:
        return self.found


def _gap(speculator: Any, hidden: Tensor, ranked: list[int]) -> float:
    """How far the last token is from having its rank, in standard deviations of the scores."""
    logits = speculator.compute_draft_logits(hidden, 0)[0].float()
    best = logits.topk(len(ranked))
    gap = (best.values[-1] - logits[ranked[-1]]).abs() / logits[logits > -1e30].std()
    if (head := getattr(speculator.model, "masked_embedding", None)) is None:
        return float(gap)
    # A tie for the last centroid decides whether its tokens are scored at all.
    scores = head.centroids(hidden)[0].float()
    edge = scores.topk(head.centroid_intermediate_top_k + 1).values[-2:].mean()
    is_disputed = torch.isin(head.token_ordering, best.indices.new_tensor(ranked))
    is_disputed ^= torch.isin(head.token_ordering, best.indices)
    margins = (scores - edge).abs().repeat_interleave(head.vocab_size_per_centroid) / scores.std()
    return min([float(gap), *margins[is_disputed].tolist()])
