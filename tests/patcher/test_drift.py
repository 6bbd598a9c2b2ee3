"""The drift check fails on each change to what graft uses of vLLM, and on no other."""

import ast
from collections import defaultdict
from contextlib import contextmanager

import pytest

from graft.patcher.drift import compare, find_drift
from graft.patcher.fingerprint import MODULE, fingerprint
from graft.patcher.package import Package
from graft.patcher.record import read_record
from graft.patcher.scopes import Scope
from tests.patcher.copies import contents, edit

RECORD = read_record()
SAMPLER = "v1/worker/gpu/spec_decode/rejection_sampler.py"
VERIFY = "vllm.v1.worker.gpu.spec_decode.rejection_sampler.RejectionSampler._verify"


@pytest.fixture(scope="module")
def trees(stock_texts):
    return {file: ast.parse(stock_texts[file]) for file in RECORD}


@contextmanager
def changed(places, value):
    before = [getattr(node, field) for node, field in places]
    for node, field in places:
        setattr(node, field, value)
    try:
        yield
    finally:
        for (node, field), old in zip(places, before, strict=True):
            setattr(node, field, old)


def assert_reported(file, tree, path, change):
    use = RECORD[file].names[path]
    (report,) = map(str, compare(file, tree, {path: use}))
    assert f".{path} {change}" in report
    assert report.endswith(f"used by: {', '.join(use.users)}")


def definitions(trees):
    for file, tree in trees.items():
        module = Scope(tree, f"vllm/{file}")
        for path in RECORD[file].names:
            for node in fingerprint(module, path).definitions:
                yield file, tree, path, node


def test_renaming_any_name_is_reported(trees):
    for file, tree in trees.items():
        assert not [*compare(file, tree, RECORD[file].names)]
        places = defaultdict(list)  # of each word, as a search and replace would find them
        for node in ast.walk(tree):
            for field, value in vars(node).items():
                if isinstance(value, str):
                    places[value].append((node, field))
        for path, use in RECORD[file].names.items():
            if use.signature.startswith("fields("):
                first = use.signature.removeprefix("fields(").split(",")[0].strip("=.)")
                with changed(places[first], "renamed"):
                    assert_reported(file, tree, path, "has another signature")
            elif path != MODULE:
                name = path.rpartition(".")[2]
                with changed(places[name], "renamed"):
                    # A class with no constructor of its own may still take its fields.
                    assert_reported(file, tree, path, "" if name == "__init__" else "is gone")


def test_a_new_parameter_or_base_of_any_definition_is_reported(trees):
    for file, tree, path, node in definitions(trees):
        if isinstance(node, ast.ClassDef):
            change = changed([(node, "bases")], [*node.bases, ast.Name("New")])
        else:
            change = changed([(node.args, "args")], [ast.arg("new"), *node.args.args])
        with change:
            assert_reported(file, tree, path, "has another signature")


def test_a_new_statement_in_any_body_that_we_replace_is_reported(trees):
    replaced = [each for each in definitions(trees) if RECORD[each[0]].names[each[2]].body]
    assert replaced
    for file, tree, path, node in replaced:
        with changed([(node, "body")], [ast.Return(), *node.body]):
            assert_reported(file, tree, path, "has another body")


def test_every_name_of_a_missing_file_is_reported(tmp_path):
    gone = {(each.file, each.path) for each in find_drift(Package(tmp_path), RECORD)}
    assert gone == {(file, path) for file, used in RECORD.items() for path in used.names}


@pytest.mark.parametrize("flags", [[], ["--check"], ["--diff"]])
def test_a_renamed_method_that_we_override_stops_the_command(root, patch, flags):
    edit(root / SAMPLER, "_verify(", "_check(")
    drifted = contents(root)
    code, report = patch(*flags)
    assert (code, contents(root)) == (1, drifted)
    assert f"{VERIFY} is gone.\n  used by: experimental/tree/" in report


def test_another_signature_is_shown_beside_the_old(root, patch):
    edit(root / SAMPLER, "def _verify(\n        self,", "def _verify(\n        self, first,")
    code, report = patch("--check")
    assert code == 1
    assert f"{VERIFY} has another signature.\n  was: function(self, logits, " in report
    assert "\n  now: function(self, first, logits, " in report


def test_a_variable_that_is_declared_and_no_longer_served_is_reported(root, patch):
    edit(root / "envs.py", '"VLLM_MOE_SKIP_PADDING":', '"VLLM_SKIP_PADDING":')
    code, report = patch("--check")
    assert (code, "vllm.envs.VLLM_MOE_SKIP_PADDING has another signature" in report) == (1, True)


def test_a_file_that_does_not_compile_is_reported(root, patch):
    edit(root / "logger.py", "def init_logger(", "def init_logger((")
    code, report = patch("--check")
    assert (code, "vllm.logger.init_logger does not compile" in report) == (1, True)


def test_a_change_to_what_we_do_not_use_passes(root, patch):
    edit(root / SAMPLER, "    def _verify(", "    def new(self): ...\n\n    def _verify(  # a note")
    assert patch("--check")[0] == 0


def test_drift_does_not_block_a_revert(root, patch):
    patch()
    edit(root / SAMPLER, "_verify(\n", "_check(\n")
    (root / "envs.py").unlink()
    assert (patch("--check")[0], patch("--revert")[0]) == (1, 0)
    assert not Package(root).marked_files()
