"""The serving benchmark's requests, its rivals, its tables, and a whole run on the emulator."""

import itertools
import json
import random
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest

from graft.errors import GraftError
from graft.patcher.package import Package
from scripts.bench import inputs, markdown, results
from scripts.bench.__main__ import main, parse_arguments
from scripts.bench.machine import ROOT
from scripts.bench.serving import servers, tables, traffic
from scripts.bench.serving.checkout import find_install
from scripts.lib import agent

PAIR = ["--model", str(ROOT / "tests/pairs/dense/target")]
PAIR += ["--drafter", str(ROOT / "tests/pairs/dense/dflash")]
CASES = inputs.read_cases(traffic.Case, parse_arguments(["serving", *PAIR]), every=True)


def runs_of(speeds):
    latencies = [f"{name}_p{rank}_ms" for name in ("token", "first_token") for rank in (50, 99)]
    return [
        {"server": server, "wave": wave, "case": "long", "users": 8, "tokens_a_second": each}
        | {"tokens_a_step": None, "estimated_speed_up": None, "gpu_busy": None}
        | dict.fromkeys(latencies, 1000 / each)
        for (server, wave), speed in speeds.items()
        for each in (speed / 2, speed, speed + 1)
    ]


def summarise(speeds):
    return {table.name: table for table in tables.summarise(runs_of(speeds), "", "abc1234")}


@pytest.fixture
def other_graft(tmp_path):
    """A folder for PYTHONPATH, with a copy of graft."""
    site = tmp_path / "site"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "graft", site / "graft", ignore=ignore)
    for name in ("experimental", "patches"):
        shutil.copytree(ROOT / name, site / "graft" / name, ignore=ignore)
    (site / "vllm").symlink_to(Package.find().root)
    return site


def test_each_stock_mode_is_compared_with_the_rounds_beside_it_and_the_best_one_counts():
    # The machine is twice as fast in the second wave.
    found = summarise({("graft", 0): 100, ("plain", 0): 125, ("graft", 1): 200, ("chain", 1): 160})
    assert "| long | 8 | plain | 125 | 100 (0.80) |" in markdown.section(found["serving"])
    assert "| long | 8 | chain | 160 | 200 (1.25) |" in markdown.section(found["rivals"])
    (latency,) = found["latency"].rows
    assert (latency["a token: stock"], latency["a token: graft"]) == ("8.0 / 8.0", "10.0 / 10.0")


def test_only_a_mode_far_behind_another_stops_early():
    first = {("graft", 0): 100, ("plain", 0): 100, ("full", 0): 90, ("checkout", 0): 10}
    second = {("graft", 1): 200, ("chain", 1): 160}  # on a machine that is twice as fast
    assert tables.beaten(runs_of(first | second), "long", 8) == {"chain"}


def test_another_checkout_never_counts_as_stock():
    speeds = {("graft", 0): 200, ("checkout", 0): 250}
    assert list(summarise(speeds)) == ["rivals"]
    found = summarise(speeds | {("plain", 0): 100})
    assert [row["mode"] for row in found["serving"].rows] == ["plain"]
    text = markdown.section(found["rivals"])
    assert "| checkout | 250 | 200 (0.80) |" in text and "graft abc1234" in text


def test_every_server_gets_the_same_prompts_and_none_comes_twice():
    def prompts(seed):
        return [each.body["prompt"] for each in traffic.requests(CASES["filtered"], 192, seed, [])]

    assert prompts("0") == prompts("0")
    assert len({*prompts("0"), *prompts("1")}) > 0.99 * 2 * len(prompts("0"))


def test_own_prompts_replace_only_the_short_ones():
    short, long = (traffic.requests(CASES[name], 9, "0", ["Hi"]) for name in ("filtered", "long"))
    assert [each.body["prompt"] for each in short] == ["Hi"]
    assert long == traffic.requests(CASES["long"], 9, "0", [])


def test_an_agents_scripted_calls_follow_the_schema_of_their_turn():
    turns = agent.conversation(random.Random(0))
    for turn, following in itertools.pairwise(turns[:3]):
        jsonschema.validate(json.loads(following.messages[-2]["content"]), turn.schema)
    every, bound = (traffic.turns(CASES[name], 9, "0", False) for name in ("agent", "schema"))
    assert bound == [each for each in every if "structured_outputs" in each.body]
    assert len(bound) == 0.6 * len(every) and every[1].body["prompt"].endswith("assistant: ")


def test_serving_needs_a_pair(capsys):
    with pytest.raises(SystemExit):
        main(["serving"])
    assert "required: --model, --drafter" in capsys.readouterr().err


def test_grafts_own_flags_come_last_and_no_drafter_gives_no_chain(tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "Server", lambda name, flags, *others: flags[1:])
    words = ["serving", *PAIR[:2], "--drafter", "none", "--graft-args=--tree path"]
    launcher = servers.Launcher(parse_arguments(words), tmp_path)
    assert launcher.start("graft", []) == [
        *["--tree", "best-first", "--memory", "0"],
        "--tree",
        "path",
    ]
    assert launcher.start("plain", []) == []
    assert servers.rivals_for(PAIR[1], has_drafter=False) == ["plain", "full", "suffix"]


def test_the_other_graft_runs_even_from_this_checkouts_folder(other_graft):
    other = find_install(other_graft)
    command = [*other.python, "-c", "import graft.patches as p; print(p.__file__)"]
    found = subprocess.check_output(command, env=other.variables, cwd=ROOT, text=True)
    assert Path(found.strip()) == other_graft / "graft/patches/__init__.py"


def test_a_rival_that_would_run_any_of_this_checkouts_code_is_refused(other_graft):
    shutil.rmtree(other_graft / "graft/experimental")
    with pytest.raises(GraftError, match=r"has no graft\.experimental of its own"):
        find_install(other_graft)
    with pytest.raises(GraftError, match="has no graft and no"):
        find_install(ROOT)
    with pytest.raises(GraftError, match="does not exist"):
        find_install(other_graft / "missing")
    with pytest.raises(GraftError, match="is no Python"):
        find_install(other_graft / "graft/cli.py")


@pytest.mark.emulated
@pytest.mark.thorough
def test_it_compares_a_tree_server_with_a_stock_one_and_another_checkouts(other_graft, tmp_path):
    with (other_graft / "graft/experimental/__init__.py").open("a") as file:
        file.write('import sys; print("the other graft", file=sys.stderr)\n')
    flags = "--rivals chain --cases filtered --users 2 --rounds 1 --tokens 4 --kv-gib 0.1 --ramp 0"
    paths = ["--against", str(other_graft), "--out", str(tmp_path)]
    main(["serving", *PAIR, *paths, *flags.split(), "--seconds", "15"])
    serving, _, rivals = results.read(tmp_path / "bench.json")
    assert [row["rival"] for row in rivals.rows] == ["checkout", "chain"]
    assert serving.rows[0]["stock"] == rivals.rows[1]["theirs"] > 0
    logs = [(tmp_path / f"serving-{n}.log").read_text() for n in ("graft", "checkout", "chain")]
    assert ["best-first trees" in log for log in logs] == [True, True, False]
    assert ["the other graft" in log for log in logs] == [False, True, False]
