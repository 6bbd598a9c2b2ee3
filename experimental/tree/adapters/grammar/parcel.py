"""All that comes with a step's masks goes to the GPU in one buffer of int32."""

import numpy as np
import torch
from torch import Tensor

from ...candidates.hints import HINT_TOKENS
from ...grammar.messages import Masks
from ...rounding import cdiv
from ...verify.masks import DeviceMasks

_ALIGNMENT = 4  # words. Triton would compile a kernel again for a pointer that is less aligned.


class Parcel:
    def __init__(self, masks: Masks, requests: list[int], num_reqs: int) -> None:
        """`requests` has each masked request's index in the batch."""
        grammars = np.zeros(num_reqs, np.int64)
        grammars[requests] = masks.grammars
        hints = np.empty(0) if masks.hints is None else masks.hints
        # The builder's parts come first, so that their addresses do not follow the trees' sizes.
        self.parts = [grammars.view(np.int32), np.array(requests), hints, masks.of_node]
        self.places, self.size = [], 0
        for part in self.parts:
            self.places.append(slice(self.size, self.size + part.size))
            self.size += _ALIGNMENT * cdiv(part.size, _ALIGNMENT)

    @staticmethod
    def max_size(max_num_reqs: int, tree_size: int) -> int:
        return max_num_reqs * (3 + HINT_TOKENS + tree_size) + 4 * _ALIGNMENT

    def write(self, buffer: np.ndarray) -> None:
        for place, part in zip(self.places, self.parts, strict=True):
            buffer[place] = part.ravel()

    def read(self, buffer: Tensor, bits: Tensor) -> DeviceMasks:
        grammars, requests, hints, of_node = (buffer[place] for place in self.places)
        return DeviceMasks(
            bits,
            of_node.view(len(requests), -1),
            requests,
            hints.view(len(requests), -1) if len(hints) else None,
            grammars.view(torch.int64),
        )
