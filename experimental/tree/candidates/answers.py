"""With --memory, the scheduler tells every rank who owns each request, and what was answered."""

import itertools
import secrets
from collections.abc import Iterator
from typing import NamedTuple

CONTEXT = 8  # tokens in the longest run that is looked up
NOBODY = 0  # owns no answer


def unused_owners() -> Iterator[int]:
    """The numbers have 43 bits, and start at a secret.

    An owner's number decides where its entries go. A user who knew another's could tell from their
    own evicted entries what the other had written.
    """
    return itertools.count(NOBODY + 1 + secrets.randbits(42))


class Answer(NamedTuple):
    owner: int
    tokens: list[int]  # after the prompt's last CONTEXT, which are never proposed; -1 pads those


class MemoryUpdate(NamedTuple):
    owners: dict[str, int]  # of the step's new and resumed requests, by id
    answers: list[Answer]
