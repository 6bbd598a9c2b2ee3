"""Read an experiment's manifest as people write it."""

import argparse
import importlib
from pathlib import Path

import pytest

from graft import manifests
from graft.errors import GraftError
from graft.launch.setting_flags import add_settings
from graft.settings import SETTINGS

CLEAN = (Path(__file__).parent.parent / "experimental/draft_trunc/manifest.yaml").read_text()


@pytest.fixture
def read(monkeypatch, tmp_path):
    (tmp_path / "mine").mkdir()
    monkeypatch.setattr(importlib.import_module("graft.experimental"), "__path__", [str(tmp_path)])
    monkeypatch.setattr(manifests, "manifests", manifests.manifests.__wrapped__)

    def run(text):
        (tmp_path / "mine/manifest.yaml").write_bytes(text.encode())
        manifests.require_relations(SETTINGS)
        return manifests.manifests()["mine"]

    return run


def test_a_bom_crlf_blank_lines_and_blank_values_change_nothing(read):
    saved = f"\ufeffneeds:\n{CLEAN}    choices:\n".replace("\n", " \r\n\r\n")
    assert read(saved) == read(CLEAN)
    assert read(saved).settings["live"]["whole"] == [0, 255]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "manifest.yaml must hold `key: value` lines, of overlay, needs, settings"),
        ("settings:\n\ta: 1", "(?s)is not YAML.*line 2"),
        ("setting: {}", "has the key 'setting'"),
        ("needs: tree", r"needs must be a list such as \[tree\], not 'tree'"),
        ("settings: {my-window: {help: x}}", "a name such as my_window, not 'my-window'"),
        ("settings: {a: text}", "a must hold `key: value` lines, of help"),
        ("settings: {a: {help: }}", "a has no help"),
        ("settings: {a: {help: x, default: 1}}", "a has the key 'default'"),
        ("settings: {a: {help: x, choices: [on, off]}}", "with quotes around on, off"),
        ("settings: {a: {help: x, choices: [Fast]}}", "in lower case"),
        ("settings: {a: {help: x, whole: ['1', '9']}}", r"whole must be \[least, most\]"),
        ("settings: {a: {help: x, auto: 'false'}}", "auto must be true or false"),
        ("settings: {a: {help: x, needs: Tree}}", "a needs 'Tree', which is not a setting"),
        ("settings: {a: {help: x, replaces: trunc.}}", "a replaces 'trunc.'"),
    ],
)
def test_a_mistake_is_named(read, text, cause):
    with pytest.raises(GraftError, match=cause):
        read(text)


def test_help_may_hold_a_percent_sign(monkeypatch):
    monkeypatch.setattr(SETTINGS["depth"], "help", "30% deeper")
    add_settings(parser := argparse.ArgumentParser())
    assert "30% deeper" in parser.format_help()
