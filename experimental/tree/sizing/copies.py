"""`Copies` notices when the lookup carries every request, so that the drafter can be skipped.

A step's result comes two steps late, so the end of a copy costs two steps with no drafter. Only a
copy that has lasted is likely to last long enough to pay for those.
"""

from collections.abc import Iterable, Mapping

_LEAST_DRAFTS = 16  # accepted in one step, which mean a copy even beside a shallow drafter
_LEAST_STEPS = 4


class Copies:
    def __init__(self, drafter_depth: int) -> None:
        self.least_drafts = max(drafter_depth + 1, _LEAST_DRAFTS)
        self.steps: dict[str, int] = {}  # in a row, of each request that is copying

    def see(self, gained: Mapping[str, int]) -> None:
        """Each request that decoded in the last step gained so many tokens."""
        copying = (name for name, tokens in gained.items() if tokens > self.least_drafts)
        self.steps = {name: self.steps.get(name, 0) + 1 for name in copying}

    def are_sure(self, requests: Iterable[str]) -> bool:
        return all(self.steps.get(name, 0) >= _LEAST_STEPS for name in requests)
