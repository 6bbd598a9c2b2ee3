"""The drift check fails on each change to what graft uses of vLLM, and on no other."""

import ast
import dataclasses
from collections import defaultdict
from contextlib import contextmanager

import pytest

from graft.patcher.drift import compare, find_drift
from graft.patcher.fingerprint import MODULE, fingerprint
from graft.patcher.package import Package
from graft.patcher.record import EXTENDS, STANDS_IN, read_record
from graft.patcher.scopes import Scope
from tests.patcher.copies import PATCHES, contents, edit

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
    assert f".{path.removesuffix('.__init__') if 'fields' in change else path} {change}" in report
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
            if path != MODULE and not use.signature.startswith("fields("):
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


def recorded(trees, is_wanted):
    """Give the file, tree, path and module of each such name."""
    found = [
        (file, tree, path, Scope(tree, f"vllm/{file}"))
        for file, tree in trees.items()
        for path, use in RECORD[file].names.items()
        if is_wanted(use)
    ]
    assert found
    return found


def test_a_new_field_of_any_class_that_we_construct_or_copy_is_reported(trees):
    for file, tree, path, module in recorded(trees, lambda use: use.signature[:7] == "fields("):
        (node,) = fingerprint(module, path.removesuffix(".__init__")).definitions
        with changed([(node, "body")], [*node.body, *ast.parse("brand_new: int = 0").body]):
            assert_reported(file, tree, path, "has other fields")
            (found,) = compare(file, tree, {path: RECORD[file].names[path]})
            assert found.details == ("added: brand_new=...",)


def test_a_new_method_of_any_class_that_we_extend_is_reported(trees):
    for file, tree, path, module in recorded(trees, lambda use: use.role in (EXTENDS, STANDS_IN)):
        use = dataclasses.replace(RECORD[file].names[path], body=None)
        for node in fingerprint(module, path).definitions:
            with changed([(node, "body")], [*node.body, *ast.parse("def brand_new(s): 0").body]):
                (found,) = compare(file, tree, {path: use})
                assert "has new methods" in str(found) and found.details == ("added: brand_new",)


def test_another_default_of_any_field_that_we_use_is_reported(trees):
    for file, tree, path, module in recorded(trees, lambda use: use.default):
        places = [(node, "value") for node in fingerprint(module, path).nodes]
        with changed([each for each in places if hasattr(*each)], ast.Constant("other")):
            assert_reported(file, tree, path, "has another default")


def test_every_patchs_anchor_is_recorded():
    recorded = {
        (name, file, anchor.text)
        for file, used in RECORD.items()
        for name, anchor in used.anchors.items()
    }
    assert recorded == {(name, patch.file, patch.anchor) for name, patch in PATCHES.items()}


@pytest.mark.parametrize(
    "file, old, new, headline",
    [
        (
            "v1/attention/backend.py",
            "    mm_req_doc_ranges: ",
            "    brand_new: int = 0\n    mm_req_doc_ranges: ",
            "CommonAttentionMetadata has other fields, and graft builds one from another",
        ),
        (
            PATCHES["recur_mamba"].file,
            PATCHES["recur_mamba"].anchor,
            "        projected_states = projected_states[1:]\n" + PATCHES["recur_mamba"].anchor,
            "patches.recur_mamba has other code around its anchor",
        ),
        (
            "v1/worker/gpu/structured_outputs.py",
            "    def apply_grammar_bitmask(",
            "    def brand_new(self): ...\n    def apply_grammar_bitmask(",
            "StructuredOutputsWorker has new methods, and graft stands in for it",
        ),
        (
            "config/compilation.py",
            "    cudagraph_mode: CUDAGraphMode = ",
            "    cudagraph_mode: CUDAGraphMode = None  # ",
            "CompilationConfig.cudagraph_mode has another default",
        ),
    ],
    ids=["field", "anchor", "method", "default"],
)
def test_a_change_that_no_test_need_show_is_the_commands_first_finding(
    root, patch, file, old, new, headline
):
    edit(root / file, old, new)
    edit(root / "logger.py", "def init_logger(", "def renamed(")
    code, report = patch("--check")
    assert (code, headline in report.split("\n\n")[1]) == (1, True)
    assert f"at: vllm/{file}:" in report and "\nFindings: " in report


def test_a_new_field_of_a_large_config_takes_a_few_lines(root, patch):
    edit(
        root / "config/model.py",
        "    tokenizer_mode: ",
        "    brand_new: int = 0\n    tokenizer_mode: ",
    )
    finding = patch("--check")[1].split("\n\n")[1]
    assert "ModelConfig has other fields" in finding and "\n  added: brand_new=...\n" in finding
    assert "tokenizer_mode" not in finding


def test_every_name_of_a_missing_file_is_reported(tmp_path):
    gone = {(each.file, each.path) for each in find_drift(Package(tmp_path), RECORD)}
    assert gone == {
        (file, path) for file, used in RECORD.items() for path in (*used.names, *used.anchors)
    }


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
    edit(root / SAMPLER, "    def _verify(", "    def _verify(  # a note")
    edit(root / SAMPLER, "\nclass RejectionSampler", "\ndef new(): ...\nclass RejectionSampler")
    assert patch("--check")[0] == 0


def test_drift_does_not_block_a_revert(root, patch):
    patch()
    edit(root / SAMPLER, "_verify(\n", "_check(\n")
    (root / "envs.py").unlink()
    assert (patch("--check")[0], patch("--revert")[0]) == (1, 0)
    assert not Package(root).marked_files()
