"""The serving benchmark's requests, its tables, and a whole run on the emulator."""

import itertools
import json
import random

import jsonschema
import pytest

from graft.errors import GraftError
from scripts import bench
from scripts.lib import agent, serving_tables, traffic


def run(server, wave, round, speed):
    latencies = [f"{name}_p{rank}_ms" for name in ("token", "first_token") for rank in (50, 99)]
    return (
        {"server": server, "wave": wave, "round": round, "case": "long", "users": 8}
        | {"tokens_a_second": speed, "tokens_a_step": None, "estimated_speed_up": None}
        | dict.fromkeys(latencies, 1000 / speed)
    )


def test_each_stock_mode_is_compared_with_the_rounds_beside_it_and_the_best_one_counts():
    # The machine is twice as fast in the second wave.
    speeds = {("graft", 0): 100, ("plain", 0): 125, ("graft", 1): 200, ("chain", 1): 160}
    runs = [run(*key, round, speed) for key, speed in speeds.items() for round in range(3)]
    (row,), latencies = serving_tables.summarise(runs).values()
    assert (row["best stock"], row["graft / best"], row["chain"]) == ("plain", 0.8, 160)
    assert [(each["server"], each["p99"]) for each in latencies][1] == ("plain", 8)


def test_every_server_gets_the_same_prompts_and_none_comes_twice():
    def prompts(seed):
        requests = traffic.requests(traffic.CASES["filtered"], 192, seed, None)
        return [each.body["prompt"] for each in requests]

    assert prompts("0") == prompts("0")
    assert len({*prompts("0"), *prompts("1")}) > 0.99 * 2 * len(prompts("0"))


def test_an_agents_scripted_calls_follow_the_schema_of_their_turn():
    turns = agent.conversation(random.Random(0))
    for turn, following in itertools.pairwise(turns[:3]):
        jsonschema.validate(json.loads(following.messages[-2]["content"]), turn.schema)
    every, bound = (
        traffic.turns(traffic.CASES[name], 9, "0", False) for name in ("agent", "schema")
    )
    assert bound == [each for each in every if "structured_outputs" in each.body]
    assert len(bound) == 0.6 * len(every) and every[1].body["prompt"].endswith("assistant: ")


def test_serving_needs_a_pair(capsys):
    with pytest.raises(SystemExit):
        bench.parse_arguments(["--sections", "serving"])
    assert "need --model and --drafter" in capsys.readouterr().err


def test_a_second_run_keeps_the_firsts_results_and_a_bad_folder_stops_it_early(
    tmp_path, monkeypatch
):
    runs = []
    monkeypatch.setattr(
        bench, "measure", lambda *unused: runs.append(1) or {"t": [{"n": len(runs)}]}
    )
    flags = ["--model", "m", "--drafter", "d", "--sections", "gains", "--out"]
    for _ in range(2):
        bench.main([*flags, str(tmp_path)])
    saved = [json.loads((tmp_path / name).read_text()) for name in ("bench.json", "bench-2.json")]
    assert [each["tables"]["t"] for each in saved] == [[{"n": 1}], [{"n": 2}]]
    with pytest.raises(GraftError, match="cannot be written"):
        bench.main([*flags, str(tmp_path / "bench.json" / "below")])
    assert len(runs) == 2


@pytest.mark.emulated
@pytest.mark.thorough
def test_it_compares_a_tree_server_with_a_stock_one(models, tmp_path):
    pair = ["--model", models.dense, "--drafter", models.dflash, "--out", str(tmp_path)]
    flags = "--sections serving --rivals chain --cases filtered --users 2 --rounds 1 --tokens 4"
    bench.main([*pair, *flags.split(), "--kv-gib", "0.1", "--seconds", "15", "--ramp", "0"])
    (row,) = json.loads((tmp_path / "bench.json").read_text())["tables"]["serving: tokens a second"]
    assert row["graft / best"] == pytest.approx(row["graft"] / row["chain"])
    logs = [(tmp_path / f"serving-{name}.log").read_text() for name in ("graft", "chain")]
    assert ["best-first trees" in log for log in logs] == [True, False]
