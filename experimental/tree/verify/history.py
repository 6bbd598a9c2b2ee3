"""A node's history is read backwards: up its own path, and on into the request's text."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Text(NamedTuple):
    """vLLM keeps each request's tokens by slot, up to and including the root."""

    tokens: Tensor  # [max_num_reqs, longest]
    lengths: Tensor
    prompt_lengths: Tensor


@triton.jit
def ends_with(
    word_ptr: tl.tensor,
    length: tl.tensor,  # of the word. Nothing matches where it is negative.
    node: tl.tensor,  # of the same shape as `length`; the other arguments broadcast to it
    parents_ptr: tl.tensor,  # of the node's tree
    tokens_ptr: tl.tensor,
    text_ptr: tl.tensor,  # the first token of the text that may take part
    text_length: tl.tensor,  # from there
) -> tl.tensor:
    """The word matches if the node's history, with its own token, ends with it."""
    is_match = length >= 0
    unread = tl.zeros_like(length) + text_length
    while tl.max(tl.where(is_match, length, 0)) > 0:
        is_open = is_match & (length > 0)
        is_drafted = is_open & (node > 0)
        drafted = tl.load(tokens_ptr + node, is_drafted, -1)
        written = tl.load(text_ptr + unread - 1, is_open & (node == 0) & (unread > 0), -1)
        wanted = tl.load(word_ptr + length - 1, is_open, -1)
        is_match &= tl.where(is_drafted, drafted, written) == wanted
        unread -= (node == 0).to(tl.int32)
        node = tl.load(parents_ptr + node, is_drafted, 0)
        length -= 1
    return is_match
