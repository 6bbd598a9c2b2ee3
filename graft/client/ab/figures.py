"""Compute throughput and latency from the timings of a load's requests."""

import statistics

from graft.client.ab.stream import Timing


def of(timings: list[Timing], start: float, end: float) -> dict[str, float | None]:
    """Compute the figures of the window from `start` to `end`. One without data is None.

    Throughput counts the tokens that arrive in the window. TTFT covers the requests that are due in
    it, however late their answers come. TPOT covers the requests that end in it.
    """
    due = [each for each in timings if start <= each.due <= end]
    ended = [each for each in timings if start <= each.due + each.last <= end]
    decoded = [each for each in ended if each.later_tokens and each.last > each.first]
    ttft = _percentiles([1e3 * each.first for each in due if each.is_streamed])
    tpot = _percentiles([1e3 * (each.last - each.first) / each.later_tokens for each in decoded])
    return {
        "tokens_a_second": throughput(timings, start, end),
        "user_tokens_a_second": _ratio(
            sum(each.tokens for each in due), sum(each.last for each in due)
        ),
        "first_token_ms": ttft[50],
        "token_ms": _ratio(
            sum(1e3 * (each.last - each.first) for each in decoded),
            sum(each.later_tokens for each in decoded),
        ),
        **{f"first_token_p{rank}_ms": value for rank, value in ttft.items()},
        **{f"token_p{rank}_ms": value for rank, value in tpot.items()},
    }


def throughput(timings: list[Timing], start: float, end: float) -> float | None:
    tokens = sum(
        count
        for each in timings
        for seconds, count in each.arrivals
        if start <= each.due + seconds <= end
    )
    return _ratio(tokens, end - start)


def _ratio(top: float, bottom: float) -> float | None:
    return top / bottom if top and bottom else None


def _percentiles(values: list[float]) -> dict[int, float | None]:
    cuts = statistics.quantiles(values, n=100, method="inclusive") if values[1:] else values * 99
    return {rank: cuts[rank - 1] if cuts else None for rank in (50, 95, 99)}
