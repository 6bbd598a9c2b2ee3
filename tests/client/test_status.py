"""Check the figures and the control line of `graft status`."""

import pytest
from prometheus_client.samples import Sample

from graft.client.api import Metrics
from graft.client.status import screen


def test_it_divides_by_our_count_of_steps_and_not_by_vllms():
    counts = {
        "graft:nodes_verified": 48,
        "graft:verified_steps": 8,
        "vllm:spec_decode_num_drafts": 6,
    }
    now = Metrics([Sample(f"{name}_total", {}, count) for name, count in counts.items()])
    text = " ".join(screen("url", Metrics([]), now, 1).split())
    assert "nodes verified a step 6.00 6.00" in text


def test_the_speed_up_is_shown_for_now_and_since_boot_and_only_where_it_is_estimated():
    def after(seconds, plain):
        totals = {"graft:step_seconds_total": seconds, "graft:plain_step_seconds_total": plain}
        return Metrics([Sample(name, {}, total) for name, total in totals.items()])

    for now, figures in [(after(10, 19), "0.50 1.90"), (after(8, 18), "- 2.25")]:
        text = " ".join(screen("url", after(8, 18), now, 1).split())
        assert f"estimated speed-up {figures} " in text


SETTING = Sample("graft:setting", {"name": "control", "value": "True"}, 1)
LIVE = Sample("graft:control_value", {"name": "live"}, 4.0)


def ok(value):
    return Sample("graft:control_ok", {}, value)


def folder(state):
    return Sample("graft:control_folder", {"state": state}, 1)


@pytest.mark.parametrize(
    ("samples", "line"),
    [
        ([], "none"),
        ([SETTING, LIVE, ok(1), folder("writable")], "live 4"),
        ([SETTING, LIVE, ok(0)], "live 4; THE FILE IS REFUSED: see `graft ctl`"),
        ([SETTING], "unknown; the server reports no status: see `graft ctl`"),
        ([SETTING, folder("writable")], "unknown; the server reports no status: see `graft ctl`"),
        (
            [SETTING, folder("gone")],
            "unknown; the control file's folder is gone for the server",
        ),
        (
            [SETTING, LIVE, ok(1), folder("read-only")],
            "live 4; the control file's folder is read-only for the server",
        ),
    ],
)
def test_it_tells_a_refused_file_from_a_missing_status(samples, line):
    text = " ".join(screen("url", Metrics([]), Metrics(samples), 1).split())
    assert f" control {line} load " in text
