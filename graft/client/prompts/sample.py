"""Draw a seeded sample from files of any size, in one pass."""

import heapq
import json
import random
from collections.abc import Iterable

from graft.client.prompts.request import Request

MAX_BYTES = 128 << 20  # The sample's bodies take at most this much as JSON.


def draw(
    requests: Iterable[tuple[str, Request]], size: int, seed: int
) -> tuple[list[Request], int]:
    """Return at most `size` requests in a random order, and the number that there were.

    Each gets a random key, and the highest keys stay. So a smaller sample begins a larger one.
    """
    keys, held, total = random.Random(seed), 0, 0
    heap: list[tuple[float, int, int, Request]] = []
    highest_dropped = -1.0  # without it, small requests would fill the room that a large one leaves
    for total, (place, request) in enumerate(requests, 1):
        if (key := keys.random()) < highest_dropped:
            continue
        length = len(json.dumps(request.body))
        heapq.heappush(heap, (key, total, length, request._replace(place=place, number=total)))
        held += length
        while len(heap) > size or (held > MAX_BYTES and len(heap) > 1):
            highest_dropped, _, length, _ = heapq.heappop(heap)
            held -= length
    return [request for *_, request in sorted(heap, reverse=True)], total
