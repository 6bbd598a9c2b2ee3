"""The first layer of a forward pass works something out, and the others reuse it."""

from collections.abc import Callable
from typing import Any, TypeVar

from vllm.forward_context import get_forward_context

_Value = TypeVar("_Value")


class PerPass:
    """A later pass makes its own values, so that its CUDA graph includes the work."""

    def __init__(self) -> None:
        self.context: object = None
        self.made: list[tuple[object, Any]] = []

    def get(self, source: object, make: Callable[[], _Value]) -> _Value:
        """The layers that give the very same `source` share a value."""
        if (context := get_forward_context()) is not self.context:
            self.context, self.made = context, []
        for known, value in self.made:
            if known is source:
                return value
        self.made.append((source, value := make()))
        return value
