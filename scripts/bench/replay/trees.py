"""graft's own builder makes each step's trees here, in Triton's interpreter, with no engine.

The requests all start together. Request i has the seed i.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

from graft.experimental.tree.batch import NO_TREES, Plan, TreeBatch
from graft.experimental.tree.builders.builder import GrammarClues
from graft.experimental.tree.builders.tuned import TunedBuilder
from graft.experimental.tree.candidates.arrivals import Arrival
from graft.experimental.tree.candidates.choices import Candidates, Choices
from graft.experimental.tree.candidates.shortlist import noise_of
from graft.experimental.tree.candidates.successors import Successors
from graft.experimental.tree.noise import Noise
from graft.experimental.tree.shape import Shape
from graft.experimental.tree.successors.table import Table
from graft.experimental.tree.trees import Trees
from graft.experimental.tree.verify.place import place
from scripts.bench.replay.model import Target

_CPU, _GPU_BYTES = torch.device("cpu"), 80 << 30


@dataclass
class Answer:
    prompt: list[int]
    tokens: list[int]
    steps: int = 0  # after the prefill, which gives the first token


class Replay:
    def __init__(
        self,
        target: Target,
        prompts: list[list[int]],
        temperature: float,
        length: int,  # of an answer, at most
        nodes: int,
        table: Table | None,  # with None, no successors draft
    ) -> None:
        self.target, self.length, self.answers = target, length, [Answer(p, []) for p in prompts]
        shape, count = Shape("best-first", 0, nodes, is_tuned=True), len(prompts)
        temperatures, longest = torch.full([count], float(temperature)), max(map(len, prompts))
        self.trees = Trees.allocate(count, nodes, shape.max_depth, _CPU)
        self.noise = Noise(gumbel_noised_argmax, temperatures, torch.arange(count), False)
        self.vocabulary = torch.arange(target.model.config.vocab_size)
        successors = None if table is None else Successors.allocate(self.trees, self.noise)
        if successors and table:
            successors.share(table)
        sizes = (len(self.vocabulary), longest + length, _GPU_BYTES)
        self.builder = TunedBuilder(shape, self.trees, *sizes, successors)
        for slot in range(count):
            self.builder.add_request(Arrival(slot, temperature, owner=slot, seed=slot))
        self.text = torch.zeros(count, longest + length, dtype=torch.int32)
        self.num_sampled = torch.ones(count, dtype=torch.int32)
        self.caches: dict[int, Any] = {}
        self.known: list[Answer] = []

    def run(self, known: list[Answer] | None = None) -> list[Answer]:
        """Drafts never change an answer. So with known answers and no table, no model runs."""
        self.known = known or []
        for slot, answer in enumerate(self.answers):
            logits = None
            if not known:
                logits, self.caches[slot] = self.target.prefill(answer.prompt)
            answer.tokens.append(self._sample(slot, logits, 0))
        while live := [slot for slot, each in enumerate(self.answers) if not self._ends(each)]:
            for slot, drafts in zip(live, self._build(torch.tensor(live)), strict=True):
                self._verify(slot, drafts)
        return self.answers

    def _ends(self, answer: Answer) -> bool:
        return len(answer.tokens) == self.length or answer.tokens[-1] in self.target.ends

    def _build(self, slots: Tensor) -> Tensor:
        texts = [[*each.prompt, *each.tokens] for each in self.answers]
        for slot, text in enumerate(texts):
            self.text[slot, : len(text)] = torch.tensor(text)
        lengths = torch.tensor(list(map(len, texts)), dtype=torch.int32)
        unused: list[Any] = [None] * 6
        last, plan = torch.tensor([text[-1:] for text in texts]), Plan(self.trees.size - 1)
        batch = TreeBatch(plan, NO_TREES, slots, *unused, self.text, lengths, last)  # type: ignore[call-arg]
        candidates = Candidates(Choices.allocate((1, 0, 1), _CPU), None, self.noise.temperatures)
        return self.builder.build(batch, candidates, self.num_sampled[slots], GrammarClues())

    def _verify(self, slot: int, drafts: Tensor) -> None:
        answer, trees, slots = self.answers[slot], self.trees, torch.tensor([slot])
        tokens = torch.cat([drafts.new_tensor(answer.tokens[-1:]), drafts])
        starts = torch.tensor([0, len(tokens)], dtype=torch.int32)
        place(tokens.int(), 0 * tokens, starts, slots, 0 * self.num_sampled, trees)
        parents, logits = trees.parents[slot].tolist(), None
        if not self.known:
            logits = self.target.verify(self.caches[slot], tokens, parents)
        children = {pair: node for node, pair in enumerate(zip(parents, tokens.tolist())) if node}  # noqa: B905
        path = [0]
        while True:
            answer.tokens.append(self._sample(slot, logits, path[-1]))
            if self._ends(answer) or not (child := children.get((path[-1], answer.tokens[-1]))):
                break
            path.append(child)
        answer.steps += 1
        trees.paths[slot, : len(path)], self.num_sampled[slot] = torch.tensor(path), len(path)
        if logits is not None:
            self.builder.see_logits(logits, starts, slots, self.num_sampled[slots])
            self.target.commit(self.caches[slot], len(tokens), path)

    def _sample(self, slot: int, logits: Tensor | None, node: int) -> int:
        answer = self.answers[slot]
        if logits is None:
            return self.known[slot].tokens[len(answer.tokens)]
        position = torch.tensor([len(answer.prompt) + len(answer.tokens) - 1])
        noise = noise_of(self.vocabulary[None], torch.tensor([slot]), position, self.noise)
        return int((logits[node] + noise[0]).argmax())
