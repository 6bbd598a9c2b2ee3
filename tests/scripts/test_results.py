"""Results files, and the docs that are generated from the committed one."""

import json
import re
import shlex
import shutil
from importlib.metadata import version

import pytest

from graft.errors import GraftError
from scripts.bench import acceptance, inputs, kernel, page, results, step
from scripts.bench.__main__ import main, parse_arguments
from scripts.bench.machine import ROOT
from scripts.bench.replay import command as replay
from scripts.bench.results import Table
from scripts.bench.serving import command as serving

COMMITTED = results.read(ROOT / page.RECORD)
PAIR = ["--model", "/some/where/dense/target", "--drafter", "owner/drafter"]
# As the first `make bench` wrote it, with made-up figures.
VERSION_1 = {
    "version": 1,
    "model": "Qwen3-8B's shape, random weights",
    "drafter": None,
    "emulated": False,
    "rounds": 3,
    "tables": {
        "tree attention": [{"batch": 1, "rows": 32, "tree us": 10.312345, "ratio": 0.6954321}],
        "GiB of tensors on the GPU": [{"graft": 21.5, "stock chain": 21.25}],
        "tokens a step": [
            {"prompts": "chat", "temperature": 0, "tuned scores": 3.875},
            {"prompts": "edit", "temperature": 1, "tuned scores": None, "63 / chain": 12345.6},
        ],
    },
}


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in (page.RECORD, "requirements.lock"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "README.md").write_text("Top\n<!-- results -->\nold\n<!-- /results -->\nEnd\n")
    return tmp_path


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """It runs the serving command, with these rates of graft's in place of a measurement."""

    def run(rates, *flags):
        def measure(args, folder):
            for rate in rates:
                row = {"case": "unfiltered", "users": 1, "stock": 200, "graft": int(rate)}
                yield Table(name="serving", title="T", ratios={"graft": "stock"}, rows=[row])

        monkeypatch.setattr(serving, "measure", measure)
        main(["serving", *PAIR, "--out", str(tmp_path), *flags])

    return run


def test_the_generated_docs_are_not_stale():
    for name, text in page.generate(COMMITTED, ROOT).items():
        assert (ROOT / name).read_text("utf-8") == text, "Run `python -m scripts.bench publish`."


@pytest.mark.parametrize("table", COMMITTED, ids=lambda table: table.name)
def test_every_published_table_names_its_machine_and_a_case_that_measures_it(table):
    assert table.machine.hardware and table.machine.vllm and table.method
    args = parse_arguments(shlex.split(table.command))
    if args.command != "serving":
        kind = {"kernel": kernel, "step": step, "acceptance": acceptance, "replay": replay}[
            args.command
        ].Case
        assert list(inputs.read_cases(kind, args)) == [table.name]


def test_a_file_of_version_1_opens_whole(tmp_path, capsys):
    (path := tmp_path / "bench.json").write_text(json.dumps(VERSION_1))
    assert {table.title: table.rows for table in results.read(path)} == VERSION_1["tables"]
    main(["show", str(path)])
    text = capsys.readouterr().out
    assert re.findall("## (.*)", text) == list(VERSION_1["tables"])
    assert "| 1 | 32 | 10.31 | 0.6954 |" in text and "| 21.5 | 21.25 |" in text
    assert "| chat | 0 | 3.875 |  |\n| edit | 1 |  | 12,346 |" in text
    facts = {name: VERSION_1[name] for name in ("model", "drafter", "emulated", "rounds")}
    assert json.dumps(facts) in text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "cannot be read"),
        ('{"version": 3, "tables": []}', "version: Input should be 2"),
        ('{"version": 2, "tables": [{"name": "n", "title": "t"}]}', "tables.0.rows: Field req"),
    ],
)
def test_a_bad_results_file_is_refused_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "bench.json").write_text(text)
    with pytest.raises(GraftError, match=cause):
        main(["show", str(path)])


def test_a_second_run_keeps_the_firsts_results_and_a_bad_folder_stops_it_early(serve, tmp_path):
    serve([1])
    serve([2])
    saved = [results.read(tmp_path / name)[0] for name in ("bench.json", "bench-2.json")]
    assert [table.rows[0]["graft"] for table in saved] == [1, 2]
    with pytest.raises(GraftError, match="cannot be written"):
        serve(["it is not reached"], "--out", str(tmp_path / "bench.json/below"))


def test_a_failed_run_saves_its_finished_tables_with_their_versions_and_settings(serve, tmp_path):
    with pytest.raises(ValueError, match="a fault"):
        serve([1, "a fault"])
    (table,) = results.read(tmp_path / "bench.json")
    assert (table.machine.vllm, table.machine.torch) == (version("vllm"), version("torch"))
    assert table.settings.items() >= {"model": "dense/target", "rounds": 3, "memory": 0}.items()


def test_a_published_run_replaces_only_its_table_and_the_readmes_headline(serve, checkout):
    serve([301])
    publish = ["publish", str(checkout / "bench.json"), "--root", str(checkout)]
    with pytest.raises(GraftError, match="needs --note"):
        main(publish)
    main([*publish, "--note", "The weights are made up."])
    new, *others = results.read(checkout / page.RECORD)
    assert others == COMMITTED[1:] and new.rows[0]["graft"] == 301
    assert "| 200 | 301 (1.50) |" in (checkout / "docs/results.md").read_text()
    readme = (checkout / "README.md").read_text()
    assert readme.startswith("Top\n<!-- results -->\n") and readme.endswith("results -->\nEnd\n")
    assert "301 / 200 = **1.50**" in readme and "\nold\n" not in readme
    assert "made up. This is one run of default settings." in readme and "newer" not in readme


def test_the_headline_says_how_its_run_differed_from_the_defaults(serve, checkout):
    serve([301], "--memory", "4096", "--users", "1", "8", "--rounds", "3")
    main(["publish", str(checkout / "bench.json"), "--root", str(checkout), "--note", "N."])
    assert "defaults: `--users 1 8`; `--memory 4096`." in (checkout / "README.md").read_text()


def test_the_headline_says_that_its_versions_are_older_than_the_locked_ones(checkout):
    old = COMMITTED[0].model_copy(deep=True)
    old.machine.torch = "2.9"
    assert "now installs newer versions" in page.generate([old], checkout)["README.md"]
