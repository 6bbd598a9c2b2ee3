"""The worker's side: sends the trees to the scheduler, and applies the masks that come back.

Mirrors vllm.v1.worker.gpu.structured_outputs.StructuredOutputsWorker.apply_grammar_bitmask
"""

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.utils import DraftTokensHandler
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from ...build.hints import HINT_TOKENS, Hints
from ...build.sketches import Guesses
from ...build.tuned import TunedBuilder
from ...trees import Trees
from .kernel import apply_masks
from .messages import Masks, pack


def follow_grammars(runner: GPUModelRunner, trees: Trees) -> "MaskReceiver":
    runner.draft_tokens_handler = TreeSender(runner.draft_tokens_handler, trees)
    stock, tuned = runner.structured_outputs_worker, runner.speculator.tuned
    runner.structured_outputs_worker = MaskReceiver(stock, trees, tuned)
    return runner.structured_outputs_worker


class TreeSender(DraftTokensHandler):
    """The parents go in the copy that vLLM makes of the drafts, on its stream and its event."""

    def __init__(self, stock: DraftTokensHandler, trees: Trees) -> None:
        self.__dict__.update(vars(stock))
        self.trees = trees
        self.shares: tuple[list[str], np.ndarray, torch.Event] | None = None

    def send_shares(self, batch: InputBatch) -> None:
        """In a step of unequal trees, spares the scheduler the masks of nodes that got no row."""
        rows, copied = async_copy_to_np(batch.cu_num_logits), torch.Event(blocking=True)
        copied.record()
        self.shares = (batch.req_ids, rows, copied)

    def get_draft_tokens(self) -> DraftTokenIds | None:
        drafts = super().get_draft_tokens()
        if drafts and self.shares:
            names, row_starts, copied = self.shares
            copied.synchronize()
            nodes = dict(zip(names, np.diff(row_starts) - 1, strict=True))
            for name, tokens in zip(drafts.req_ids, drafts.draft_token_ids, strict=True):
                del tokens[nodes.get(name, len(tokens)) :]
        return drafts

    def set_draft_tokens(self, input_batch: InputBatch, draft_tokens: Tensor) -> None:
        self.shares = None  # they were for the last trees
        if input_batch.has_structured_output_reqs:
            parents = self.trees.parents[input_batch.idx_mapping]
            draft_tokens = pack(draft_tokens, parents[:, 1 : 1 + draft_tokens.shape[1]])
        super().set_draft_tokens(input_batch, draft_tokens)


class MaskReceiver(StructuredOutputsWorker):
    def __init__(
        self, stock: StructuredOutputsWorker, trees: Trees, tuned: TunedBuilder | None = None
    ) -> None:
        self.__dict__.update(vars(stock))
        self.trees, self.device = trees, trees.parents.device
        # vLLM's kernel reads the host's memory. A tree has too many masks for that.
        self.copy_stream = torch.cuda.Stream(self.device)
        self.bits = trees.parents.new_empty(0)
        self.hints: Hints | None = None
        self.guesses: Guesses | None = None
        self.tuned = tuned

    def take_hints(self) -> Hints | None:
        hints, self.hints = self.hints, None
        return hints

    def take_guesses(self) -> Guesses | None:
        guesses, self.guesses = self.guesses, None
        return guesses

    def apply_grammar_bitmask(
        self,
        logits: Tensor,
        input_batch: InputBatch,
        grammar_req_ids: list[str],
        grammar_bitmask: Masks | np.ndarray,
    ) -> None:
        masks = grammar_bitmask
        if not isinstance(masks, Masks):  # vLLM warms up with an array that allows everything
            none = np.full((len(grammar_req_ids), HINT_TOKENS), -1, np.int32)
            masks = Masks(masks[:1], np.zeros((len(none), 1), np.int32), none, [0] * len(none))
        main_stream = torch.cuda.current_stream()
        if len(self.bits) < len(masks.bits):
            self.bits = self.bits.new_empty(len(masks.bits) * 5 // 4, masks.bits.shape[1])
            self.copy_stream.wait_stream(main_stream)  # which may still read that memory
        # On its own stream, the large copy need not wait for the target.
        with torch.cuda.stream(self.copy_stream):
            bits = async_tensor_h2d(masks.bits, out=self.bits[: len(masks.bits)])
        index_of = {name: index for index, name in enumerate(input_batch.req_ids)}
        indices = [index_of[name] for name in grammar_req_ids]
        requests = async_tensor_h2d(indices, self.device, torch.int32)
        of_node = async_tensor_h2d(masks.of_node, self.device, torch.int32)
        if masks.hints is not None:
            self.hints = Hints(requests, async_tensor_h2d(masks.hints, self.device, torch.int32))

        main_stream.wait_stream(self.copy_stream)
        row_starts, slots = input_batch.cu_num_logits, input_batch.idx_mapping
        apply_masks(logits, bits, of_node, requests, row_starts, slots, self.trees)
        if self.tuned and self.tuned.memory and masks.grammars:
            grammars = np.zeros(input_batch.num_reqs, np.int64)
            grammars[indices] = masks.grammars
            batch = (bits, of_node, requests, row_starts, slots)
            self.guesses = self.tuned.see_masks(async_tensor_h2d(grammars, self.device), batch)
        self.copy_stream.wait_stream(main_stream)  # before it overwrites the masks
