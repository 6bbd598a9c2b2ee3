"""With --memory, the scheduler tells every rank who owns each request, and what was answered."""

from typing import NamedTuple

CONTEXT = 8  # tokens in the longest run that is looked up
NOBODY = 0  # owns no answer


class Answer(NamedTuple):
    owner: int
    tokens: list[int]  # after the prompt's last CONTEXT, which are never proposed; -1 pads those


class MemoryUpdate(NamedTuple):
    owners: dict[str, int]  # of the step's new and resumed requests, by id
    answers: list[Answer]
