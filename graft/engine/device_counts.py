"""Running totals are kept on the GPU, and read without waiting for it."""

from typing import Any

import torch


class DeviceCounts:
    def __init__(self, *size: int, device: torch.device) -> None:
        self.totals = torch.zeros(size, dtype=torch.int64, device=device)
        self._copy = torch.zeros_like(self.totals, device="cpu", pin_memory=self.totals.is_cuda)

    def publish(self) -> None:
        self._copy.copy_(self.totals, non_blocking=True)

    def read(self) -> list[Any]:
        """The totals may be a few steps old."""
        return self._copy.tolist()
