"""A step's masks, and all that comes with them, go to the GPU in one buffer of int32."""

import numpy as np
import torch
from torch import Tensor

from ...grammar.messages import Masks
from ...rounding import cdiv
from ...verify.masks import DeviceMasks

_ALIGNMENT = 4  # words. Triton would compile a kernel again for a pointer that is less aligned.


class Parcel:
    def __init__(self, masks: Masks, requests: list[int], num_reqs: int) -> None:
        """`requests` has each masked request's index in the batch."""
        grammars = np.zeros(num_reqs, np.int64)
        grammars[requests] = masks.grammars
        self.masks, self.parts = masks, [masks.of_node, np.array(requests), grammars.view(np.int32)]
        self.parts += [] if masks.hints is None else [masks.hints]
        self.places, self.start_of_bits = [], 0
        for part in self.parts:
            self.places.append(slice(self.start_of_bits, self.start_of_bits + part.size))
            self.start_of_bits += _ALIGNMENT * cdiv(part.size, _ALIGNMENT)
        self.size = self.start_of_bits + len(masks.used) * masks.room.shape[1]

    def write(self, buffer: np.ndarray) -> None:
        for place, part in zip(self.places, self.parts, strict=True):
            buffer[place] = part.ravel()
        bits = buffer[self.start_of_bits :].reshape(len(self.masks.used), -1)
        self.masks.room.take(self.masks.used, 0, bits, "clip")  # "raise" would copy twice

    def read(self, buffer: Tensor) -> DeviceMasks:
        of_node, requests, grammars, *hints = (buffer[place] for place in self.places)
        return DeviceMasks(
            buffer[self.start_of_bits :].view(len(self.masks.used), -1),
            of_node.view(len(requests), -1),
            requests,
            hints[0].view(len(requests), -1) if hints else None,
            grammars.view(torch.int64),
        )
