"""What the first layer of a forward pass works out, and the others reuse."""

from collections.abc import Callable
from typing import Any, TypeVar

from vllm.forward_context import get_forward_context

_Value = TypeVar("_Value")


class PerPass:
    """Holds one value. A later pass makes its own, so that its CUDA graph includes the work."""

    kept: tuple[object, object, Any] | None = None

    def get(self, make: Callable[[], _Value], source: object = None) -> _Value:
        """Also makes a new value if the `source` is another than the last one's."""
        run = get_forward_context()
        if self.kept is None or self.kept[0] is not run or self.kept[1] is not source:
            self.kept = run, source, make()
        return self.kept[2]
