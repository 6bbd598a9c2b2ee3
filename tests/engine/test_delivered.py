"""The gain in the metrics is that of the tokens which reach the user."""

import pytest
from prometheus_client.samples import Sample
from vllm import SamplingParams

from graft.client.api import Metrics
from tests.engines import engine, greedy, random_prompts

pytestmark = pytest.mark.emulated


def test_drafts_past_a_requests_end_are_not_counted_as_accepted(models):
    settings, detailed = (
        {"tree": "star", "width": 1},
        {"per_request_spec_decode_metrics": "detailed"},
    )
    # As its own drafter, the model accepts every draft.
    with engine(models.dense, models.dense, 4, settings, **detailed) as tree:
        whole = tree.generate(random_prompts(5), greedy(6))
        tokens = whole.tokens[0]
        last = next(i for i in range(1, 5) if tokens[i] not in tokens[:i])
        stopping = SamplingParams(temperature=0, stop_token_ids=[tokens[last]], ignore_eos=True)
        short, stopped = (tree.generate(random_prompts(5), each) for each in (greedy(2), stopping))
        (by_position,) = (
            m.values for m in tree.llm.get_metrics() if "accepted_tokens_per" in m.name
        )
    assert [run.tokens_per_step for run in (whole, short, stopped)] == [5, 1, last]
    assert sum(by_position) == 4 + last - 1
    own = short.outputs[0].spec_decode_metrics
    assert (own.histogram, own.per_step_accepted) == ([1, 0, 0, 0, 0], [0])


def test_the_client_leaves_them_out_of_a_stock_servers_figures():
    counts = {
        "generation_tokens_total": 2,
        "time_to_first_token_seconds_count": 1,
        "spec_decode_num_drafts_total": 1,
        "spec_decode_num_accepted_tokens_total": 15,
    }
    now = Metrics([Sample(f"vllm:{name}", {}, count) for name, count in counts.items()])
    assert now.tokens_a_step(Metrics([])) == 1
