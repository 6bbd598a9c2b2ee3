"""The figures of `graft status`."""

import pytest
from prometheus_client.samples import Sample

from graft.api import Metrics
from graft.status import screen

OLDER_TAG = {"graft:nodes_verified_total": 48, "vllm:spec_decode_num_drafts_total": 6}


@pytest.mark.parametrize(
    ("counts", "nodes"),
    [(OLDER_TAG, "8.00"), (OLDER_TAG | {"graft:verified_steps_total": 8}, "6.00")],
)
def test_it_divides_by_our_count_of_steps_where_the_server_has_one(counts, nodes):
    now = Metrics([Sample(name, {}, count) for name, count in counts.items()])
    text = " ".join(screen("url", Metrics([]), now, 1).split())
    assert f"nodes verified a step {nodes} {nodes}" in text
