"""Run ab, tune and status on a real server with a tree, truncation and a control file."""

import asyncio
import functools
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from graft.cli import INTERRUPTED, main
from graft.client import status
from graft.client.ab import greedy, load
from graft.client.ab.stream import timed
from graft.client.api import Api
from graft.client.prompts.request import MESSAGES, Request
from graft.control.status import Status
from tests.servers import API_KEY, server, wait_until

pytestmark = pytest.mark.emulated

ORIGINAL = b"# mine\r\nTau = 0.05\r\nnodes 7\r\n"
# A shell makes its background jobs ignore SIGINT, and their children inherit that.
HEED_SIGINT = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    return tmp_path_factory.mktemp("live") / "new-folder/control.yaml"


@pytest.fixture(scope="module")
def live(models, control):
    flags = [
        "--drafter",
        models.dflash,
        "--tree",
        "star",
        "--trunc",
        "0",
        "--control",
        str(control),
    ]
    with server(control.parents[1], models.moe, *flags) as started:
        yield started


@pytest.fixture
def flags(live, control, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)
    monkeypatch.setattr("signal.signal", lambda *handler: None)
    control.write_bytes(ORIGINAL)
    wait_until(lambda: Status.read(control).values.get("nodes") == 7)
    (tmp_path / "p.jsonl").write_text('"abc"\n{"messages": [{"role": "user", "content": "gfe"}]}')
    places = f"--url {live.url} --control {control} --prompts {tmp_path}/p.jsonl --out {tmp_path}"
    return f"{places} --rounds 2 --concurrency 2 --requests 2 --max-tokens 4".split()


def test_ab_compares_two_settings_and_leaves_the_file(flags, live, control, tmp_path):
    main(["ab", "nodes 0", "nodes 15 tau 0", *flags, "--max-tokens", "8"])
    results = json.loads((tmp_path / "ab.json").read_text())
    (row,) = results["summary"]
    assert row["tokens_a_step"]["a"] == 1 < row["tokens_a_step"]["b"]
    assert all(row[name]["low"] > 0 for name in ("tokens_a_second", "first_token_ms", "token_ms"))
    assert (results["outputs"]["equal"], results["failed"]) == (2, [0, 0])
    assert results["sides"][0]["settings"]["tree"] == "star"
    assert control.read_bytes() == ORIGINAL
    assert live.metric("vllm:prefix_cache_hits_total") == 0


def test_a_messages_body_is_served_with_its_system_prompt(flags, live):
    chat = [{"role": "user", "content": "gfe"}]
    body = {"system": "abcd", "messages": chat, "max_tokens": 6, "min_tokens": 6}
    request = Request(MESSAGES, body | {"temperature": 0})

    async def ask():
        async with Api(live.url) as api:
            named = request.changed(model=await api.model())
            return await timed(api, named, 0), await greedy.answers(api, [named], 1, None)

    timing, (answer,) = asyncio.run(ask())
    messages = [{"role": "system", "content": body["system"]}, *chat]
    own = live.chat(messages=messages, max_tokens=6, min_tokens=6, temperature=0, ignore_eos=False)
    assert "".join(each.text for each in answer) == own["choices"][0]["message"]["content"] != ""
    assert timing.tokens == own["usage"]["completion_tokens"] == 6


@pytest.mark.thorough
def test_ab_replays_a_messages_body_with_a_thinking_budget(flags, live, tmp_path):
    logged = {"system": "abcd", "messages": [{"role": "user", "content": "gfe"}], "min_tokens": 6}
    logged |= {"max_tokens": 2000, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    (tmp_path / "p.jsonl").write_text(json.dumps(logged))
    before = live.metric("graft:nodes_verified_total")
    main(["ab", "nodes 0", "nodes 7", *flags])
    results = json.loads((tmp_path / "ab.json").read_text())
    assert (results["replay"]["endpoints"], results["failed"]) == ({MESSAGES: 1}, [0, 0])
    assert results["outputs"]["equal"] == 1 and live.metric("graft:nodes_verified_total") > before


@pytest.mark.parametrize(("best", "kept"), [(200, True), (100, False)])
def test_tune_keeps_the_best_only_if_it_wins(flags, control, monkeypatch, best, kept):
    measure, first = load.measure, {}

    async def with_scripted_speed(*arguments):
        values = Status.read(control).values
        speed = {(3, 0.2): best, (3, 0.05): 90, (7, 0.05): 100}.get(
            (values["nodes"], values["tau"])
        )
        first.update(first or await measure(*arguments))
        return first | {"tokens_a_second": speed or 50}

    monkeypatch.setattr(load, "measure", with_scripted_speed)
    assert main(["tune", *flags, "--max-tokens", "2", "--nodes", "1", "3", "--tau", "0.2"]) == 0
    assert (control.read_bytes() != ORIGINAL) == kept
    assert Status.read(control).values["tau"] == (0.2 if kept else 0.05)


def nodes_in_effect(live):
    return live.metric("graft:control_value", name="nodes")


@pytest.mark.parametrize(
    ("words", "number", "code"),
    [
        (["tune", "--nodes", "1", "3"], signal.SIGINT, INTERRUPTED),
        (["tune", "--nodes", "1", "3"], signal.SIGTERM, INTERRUPTED),
        (["ab", "nodes 0", "nodes 15"], signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_a_stopped_run_leaves_the_server_as_it_was(flags, live, control, words, number, code):
    command = [sys.executable, "-m", "graft", *words, *flags, "--rounds", "1000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=HEED_SIGINT) as client:
        wait_until(lambda: nodes_in_effect(live) != 7 or client.poll() is not None)
        client.send_signal(number)
        assert b"changes the settings of the live server" in client.communicate()[1]
    assert (client.returncode, control.read_bytes()) == (code, ORIGINAL)
    if number == signal.SIGKILL:
        wait_until(lambda: nodes_in_effect(live) == 7, 60)
        assert "is over, since it has been silent" in live.log.read_text()
    assert (Status.read(control).trial, nodes_in_effect(live)) == (None, 7)


def test_an_edit_during_a_run_wins_and_there_is_no_verdict(flags, control, monkeypatch, capsys):
    measure = load.measure

    async def after_an_edit(*arguments):
        control.write_text("nodes 1")
        return await measure(*arguments)

    monkeypatch.setattr(load, "measure", after_an_edit)
    assert main(["ab", "nodes 0", "nodes 3", *flags, "--max-tokens", "2"]) == 1
    output = capsys.readouterr()
    assert ("The run is void" in output.err, output.out) == (True, "")
    wait_until(lambda: Status.read(control).values["nodes"] == 1, 60)


def test_a_setting_that_the_server_refuses_stops_ab(flags, control, capsys):
    assert main(["ab", "current", "nodes 5", *flags]) == 1
    assert "nodes must be auto or one of" in capsys.readouterr().err
    assert control.read_bytes() == ORIGINAL


def test_the_counters_add_up_and_feed_status_and_the_dashboard(flags, live, control, capsys):
    assert main(["ctl", "--control", str(control), "--url", live.url, "live 12 nodes 16"]) == 0
    before = live.metrics()
    live.chat(max_tokens=20, temperature=0)
    screen = " ".join(status.screen(live.url, before, live.metrics(), 1).split())
    _, nodes, dead, rescues, full = map(float, re.findall(r"a step (\S+)", screen))
    assert (nodes, dead) == (12, 4) and 0 < rescues <= 1 and full < 1

    live.chat(max_tokens=1, bad_words=["ab"])
    capsys.readouterr()
    assert main(["status", live.url]) == 0
    screen = " ".join(capsys.readouterr().out.split())
    assert re.search(r"patches (\d+) of \1 applied active tree, trunc, control", screen)
    assert "live 12" in screen and "rescues a step - " in screen

    dashboard = Path(__file__).parents[3] / "monitoring/grafana/dashboards/graft.json"
    used, served = (
        re.findall(r"\b(?:vllm|graft):\w+", dashboard.read_text()),
        live.fetch("/metrics"),
    )
    assert len(used) > 15 and [name for name in used if f"\n{name}" not in served] == []
