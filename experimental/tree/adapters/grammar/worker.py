"""The worker sends its trees to the scheduler, and applies the masks that come back.

Mirrors vllm.v1.worker.gpu.structured_outputs.StructuredOutputsWorker.apply_grammar_bitmask
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import PIN_MEMORY
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.gpu.async_utils import async_copy_to_np, stream
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.utils import DraftTokensHandler
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from ...candidates.hints import HINT_TOKENS
from ...grammar.messages import Masks, pack
from ...trees import Trees
from ...verify.masks import DeviceMasks
from .parcel import Parcel


class TreeSender(DraftTokensHandler):
    """The parents travel in vLLM's own copy of the drafts, on its stream and its event."""

    def __init__(self, device: torch.device, trees: Trees) -> None:
        super().__init__(device)
        self.trees = trees
        self.shares: tuple[list[str], np.ndarray, torch.Event] | None = None

    def send_shares(self, batch: InputBatch) -> None:
        """Where trees share their rows, the scheduler need not mask the nodes that got none."""
        rows, copied = async_copy_to_np(batch.cu_num_logits), torch.Event(blocking=True)
        copied.record()
        self.shares = (batch.req_ids, rows, copied)

    def get_draft_tokens(self) -> DraftTokenIds | None:
        drafts = super().get_draft_tokens()
        if drafts and self.shares:
            names, cu_num_logits, copied = self.shares
            copied.synchronize()
            nodes = dict(zip(names, np.diff(cu_num_logits) - 1, strict=True))
            for name, tokens in zip(drafts.req_ids, drafts.draft_token_ids, strict=True):
                del tokens[nodes.get(name, len(tokens)) :]
        return drafts

    def set_draft_tokens(self, input_batch: InputBatch, draft_tokens: Tensor) -> None:
        self.shares = None  # they were for the last trees
        if input_batch.has_structured_output_reqs:
            draft_tokens = self.with_parents(input_batch, draft_tokens)
        super().set_draft_tokens(input_batch, draft_tokens)

    def with_parents(self, batch: InputBatch, drafts: Tensor) -> Tensor:
        parents = self.trees.parents[batch.idx_mapping]
        return pack(drafts, parents[:, 1 : 1 + drafts.shape[1]])


class MaskReceiver(StructuredOutputsWorker):
    def __init__(
        self,
        apply: Callable[[Tensor, Tensor, DeviceMasks], None],  # takes the logits and their starts
        trees: Trees,
    ) -> None:
        """vLLM's setup is skipped: its kernel reads host memory, and a tree outgrows its pools."""
        self.apply, self.device = apply, trees.parents.device
        self.copy_stream = torch.cuda.Stream(self.device)
        self.parcels = trees.parents.new_zeros(Parcel.max_size(*trees.parents.shape))

    def apply_grammar_bitmask(
        self,
        logits: Tensor,
        input_batch: InputBatch,
        grammar_req_ids: list[str],
        grammar_bitmask: Masks | np.ndarray,
    ) -> None:
        masks = grammar_bitmask
        if not isinstance(masks, Masks):  # vLLM warms up with an array that allows everything
            zeros = np.zeros((len(grammar_req_ids), 1), np.int32)
            none = np.full((len(zeros), HINT_TOKENS), -1, np.int32)
            masks = Masks(masks, zeros, [0] * len(zeros), none)
        index_of = {name: index for index, name in enumerate(input_batch.req_ids)}
        parcel = Parcel(masks, [index_of[name] for name in grammar_req_ids], len(index_of))
        staged = torch.empty(parcel.size, dtype=torch.int32, device="cpu", pin_memory=PIN_MEMORY)
        parcel.write(staged.numpy())
        self.parcels[: parcel.size].copy_(staged, non_blocking=True)
        main_stream = torch.cuda.current_stream()
        with stream(self.copy_stream, main_stream):  # so that it need not wait for the target
            bits = _pinned(masks.bits).to(self.device, non_blocking=True)
        bits.record_stream(main_stream)
        main_stream.wait_stream(self.copy_stream)
        self.apply(logits, input_batch.cu_num_logits, parcel.read(self.parcels, bits))


def _pinned(bits: Tensor | np.ndarray) -> Tensor:
    if isinstance(bits, Tensor):
        return bits
    staged = torch.empty(bits.shape, dtype=torch.int32, device="cpu", pin_memory=PIN_MEMORY)
    staged.numpy()[:] = bits
    return staged
