"""`graft learn`, as a user runs it."""

import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from graft.cli import main
from graft.experimental.tree.successors import table

pytestmark = pytest.mark.emulated


def test_it_answers_the_users_prompts_whatever_the_servers_variables_say(
    pairs, tmp_path, monkeypatch
):
    model, prompts, out = pairs / "dense/target", tmp_path / "prompts.txt", tmp_path / "table"
    prompts.write_bytes("\ufeffimport zebra\r\n\r\n".encode())
    monkeypatch.setenv("GRAFT_TREE", "auto")
    monkeypatch.setenv("GRAFT_SUCCESSORS", str(out))
    words = [model, "--out", out, "--tokens", "20", "--prompts", prompts, "--max-num-seqs", "4"]
    command = [sys.executable, "-m", "graft", "learn", *words, "--max-model-len", "64"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "100%" in done.stderr and f"--successors {out}" in done.stdout
    ending = AutoTokenizer.from_pretrained(model).encode("import zebra")[-4:]
    assert ending in table.load(out).runs.tolist()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--out taken", "taken exists"),
        ("--out missing/table", "there is no folder"),
        ("--out table --tokens 0", "--tokens must be from 1 to"),
        ("--out table --prompts missing.txt", "missing.txt"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").write_text("mine")
    assert main(["learn", "some/model", *words.split()]) == 1
    assert message in capsys.readouterr().err
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
