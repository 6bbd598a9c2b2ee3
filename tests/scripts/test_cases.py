"""Files of cases, and the commands that run them on offline engines."""

import json
from dataclasses import fields

import pytest
import yaml

from graft.errors import GraftError
from graft.settings import Settings
from scripts.bench import acceptance, inputs, kernel, results, step
from scripts.bench.__main__ import main, parse_arguments
from scripts.bench.machine import ROOT

PAIRS = ROOT / "tests/pairs"
STEP = {
    "title": "T",
    "pairs": {"P": {"target": "QWEN3_8B"}},
    "loads": [{"batch": [1, 2], "context": 8}],
    "engines": {"stock": {}},
}


def run(folder, command, case, *flags):
    (folder / "cases.yaml").write_text(yaml.safe_dump({"mine": case}, sort_keys=False))
    main([command, "--file", str(folder / "cases.yaml"), "--out", str(folder), *flags])
    return results.read(folder / "bench.json")[0]


def pair(name):
    return ["--model", str(PAIRS / name / "target"), "--drafter", str(PAIRS / name / "dflash")]


@pytest.mark.parametrize("module", [step, acceptance])
def test_every_built_in_engine_has_settings_that_graft_takes(module):
    args = parse_arguments([module.__name__.rpartition(".")[2]])
    cases = inputs.read_cases(module.Case, args, every=True).values()
    given = [item for c in cases for e in c.engines.values() for item in (e.graft or {}).items()]
    assert given and {name for name, _ in given} <= {each.name for each in fields(Settings)}
    assert [Settings.parse(name, str(value), name) for name, value in given].count(None) == 0


def test_a_list_in_a_load_stands_for_each_of_its_values():
    (case,) = inputs.read_cases(
        kernel.Case, parse_arguments(["kernel", "--cases", "stages"])
    ).values()
    assert [tuple(load.values()) for load in case.loads] == [(63, 0), (63, 1), (127, 0), (127, 1)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"round": 2}, r"mine\.round: Extra inputs"),
        ({"loads": [{"batch": 0, "context": 8}]}, r"loads\.0\.batch: Input should be greater"),
        ({"loads": [{"batch": 1, "context": 8, "skip": "x"}]}, "a load skips 'x'"),
        ({"pairs": {"P": {"target": "Path"}}}, "has no config Path"),
        ({"ratios": {"graft": "stock"}}, "a ratio names 'graft'"),
        ({"engines": {"a": {"controls": ["nodes 1"]}}}, "controls need `graft` settings"),
        ({"prepare": ["replay"]}, "needs --trunc-log"),
    ],
)
def test_a_bad_case_is_refused_with_its_place_and_cause(tmp_path, changes, cause):
    with pytest.raises(GraftError, match=cause):
        run(tmp_path, "step", STEP | changes)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("step --cases nothing", "has no case 'nothing'. It has dense, "),
        ("step --file missing.yaml", "missing.yaml cannot be read"),
        (f"step --file {ROOT}/LICENSE", "LICENSE (cannot be read|is not valid)"),
        ("acceptance --model m", "both --model and --drafter"),
        ("serving --model m --drafter none --rivals plain block", "block needs a --drafter"),
        ("serving --model /no/model --drafter d", "/no/model does not exist"),
        ("serving --model m --drafter d --cases long --users 64", "over the most_users"),
    ],
)
def test_bad_flags_are_refused_with_the_cause(tmp_path, words, cause):
    with pytest.raises(GraftError, match=cause):
        main([*words.split(), "--out", str(tmp_path)])


@pytest.mark.emulated
@pytest.mark.thorough
def test_acceptance_is_the_references_for_stock_and_for_a_tree(tmp_path):
    (prompts := tmp_path / "one.json").write_text(
        json.dumps(json.loads((PAIRS / "prompts.json").read_text())[:1])
    )
    tree = {"graft": {"tree": "best-first", "nodes": 15, "scores": "drafter"}}
    engines = {"chain-15": {}, "best-first-15": tree}
    case = {"title": "T", "prompts": [str(prompts)], "tokens": 48, "engines": engines}
    (row,) = run(tmp_path, "acceptance", case, *pair("dense")).rows
    expected = json.loads((PAIRS / "dense/expected.json").read_text())
    for name in engines:
        gains = expected[name]["tokens_each_step"][0]
        steps = next(n for n in range(len(gains)) if sum(gains[:n]) >= 47)
        assert row[name] == round(47 / steps, 2)


@pytest.mark.emulated
@pytest.mark.thorough
def test_each_control_of_a_step_case_reaches_its_engine(tmp_path):
    tiny = json.loads((PAIRS / "dense/target/config.json").read_text())
    tree = {"graft": {"tree": "best-first", "max_nodes": 7}, "controls": ["nodes 3", "nodes 7"]}
    case = STEP | {
        "pairs": {"P": {"target": "QWEN3_8B", "changes": tiny, "kv_gib": 0.1}},
        "loads": [{"batch": 1, "context": 8}],
        "engines": {"graft": tree},
    }
    case |= {"tokens": 4, "rounds": 1, "shows_tokens": True, "prepare": ["scramble"]}
    rows = {row["figure"]: row for row in run(tmp_path, "step", case).rows}
    assert 0 < rows["drafts a step"]["nodes 3"] <= 3 < rows["drafts a step"]["nodes 7"] <= 7
