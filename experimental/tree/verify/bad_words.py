"""A token is banned if it would complete a bad word, with the node's own path as its history.

Mirrors vllm.v1.worker.gpu.sample.bad_words._bad_words_kernel
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..rounding import cdiv
from ..trees import Trees
from .history import Text, ends_with


class BadWords(NamedTuple):
    """vLLM keeps these lists of bad words by request slot."""

    tokens: Tensor  # [max_num_reqs, most tokens]: word after word
    starts: Tensor  # [max_num_reqs, most words + 1]
    counts: Tensor


@triton.jit(
    do_not_specialize=["rows"],
    do_not_specialize_on_alignment=["expanded_idx_mapping_ptr", "nodes_ptr"],
)
def _bad_words_kernel(
    logits_ptr: tl.tensor,
    logits_stride: tl.tensor,
    rows: tl.tensor,
    expanded_idx_mapping_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    words_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    words_stride: tl.tensor,
    starts_stride: tl.tensor,
    text_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    prompt_lengths_ptr: tl.tensor,
    text_stride: tl.tensor,
    parents_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    word = (tl.program_id(1) * WORDS + tl.arange(0, WORDS))[None, :]
    slot = tl.load(expanded_idx_mapping_ptr + row, row < rows, 0).to(tl.int64)
    is_word = word < tl.load(counts_ptr + slot, row < rows, 0)
    start = tl.load(starts_ptr + slot * starts_stride + word, is_word, 0)
    length = tl.load(starts_ptr + slot * starts_stride + word + 1, is_word, 0) - start
    word_ptr = words_ptr + slot * words_stride + start

    # Only the output counts: a bad word cannot start in the prompt.
    prompt_length = tl.load(prompt_lengths_ptr + slot)
    is_due = ends_with(
        word_ptr,
        length - 1,
        tl.where(is_word, tl.load(nodes_ptr + row, row < rows, 0).to(tl.int32), 0),
        parents_ptr + slot * SIZE,
        tokens_ptr + slot * SIZE,
        text_ptr + slot * text_stride + prompt_length,
        tl.load(lengths_ptr + slot) - prompt_length,
    )
    last = tl.load(word_ptr + length - 1, is_due, 0)
    tl.store(logits_ptr + row * logits_stride + last, float("-inf"), is_due)


def ban_bad_words(
    logits: Tensor,  # [rows, vocabulary], changed in place
    expanded_idx_mapping: Tensor,  # [rows]
    nodes: Tensor,  # [rows]: each row's number in its tree
    words: BadWords,
    most_words: int,  # of any request in the batch
    text: Text,
    trees: Trees,  # after `place`
) -> None:
    rows = len(logits)
    tile_rows, tile_words = (1 if logits.is_cuda else 256), 32
    _bad_words_kernel[(cdiv(rows, tile_rows), cdiv(most_words, tile_words))](
        logits,
        logits.stride(0),
        rows,
        expanded_idx_mapping,
        nodes,
        *words,
        words.tokens.stride(0),
        words.starts.stride(0),
        *text,
        text.tokens.stride(0),
        trees.parents,
        trees.tokens,
        SIZE=trees.size,
        ROWS=tile_rows,
        WORDS=tile_words,
        num_warps=1,
    )
