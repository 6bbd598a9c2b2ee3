"""What the scheduler's timer makes of a step."""

from types import SimpleNamespace

import pytest

from graft.experimental.tree.adapters.timer import StepTimer
from graft.experimental.tree.batch import Plan
from graft.experimental.tree.sizing.costs import Step

CONTEXTS = {"tree": 700, "plain": 324, "chunk": 5000, "other": 700}


@pytest.mark.parametrize(
    ("rows", "expected", "tokens", "prefills"),
    [
        ({"plain": 1, "other": 1}, Step(2, 3, 0, 0, 1024), 2, 0),
        ({"plain": 1, "other": 1, "new": 1}, Step(2, 3, 0, 1, 1024), 2, 1),
        ({"tree": 4, "plain": 1, "chunk": 50, "new": 9}, Step(2, 3, 3, 59, 1024), 4, 2),
    ],
)
def test_a_prefill_adds_no_token_and_no_context(rows, expected, tokens, prefills):
    requests = {name: SimpleNamespace(num_output_tokens=10) for name in rows}
    cached = {name: CONTEXTS[name] for name in rows if name != "new"}
    step = SimpleNamespace(
        num_scheduled_tokens=rows,
        total_num_scheduled_tokens=sum(rows.values()),
        scheduled_new_reqs=[SimpleNamespace(req_id=name) for name in rows.keys() - cached],
        scheduled_cached_reqs=SimpleNamespace(
            req_ids=[*cached], num_computed_tokens=[*cached.values()]
        ),
        scheduled_spec_decode_tokens={"tree": [-1] * 3} if "tree" in rows else {},
    )
    timer = StepTimer(requests)
    timer.stop(step, Plan(3), SimpleNamespace(num_nodes=expected.drafts))
    for name, request in requests.items():
        request.num_output_tokens += 3 if name == "tree" else 1
    timed = timer.take()
    assert (timed.step, timed.tokens, timed.prefills) == (expected, tokens, prefills)
    assert timer.take() is None
