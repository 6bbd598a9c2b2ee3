"""--successors in the engine, on the trained target that the tests carry."""

import shutil
from unittest import mock

import pytest
import torch
from vllm import SamplingParams

from graft.errors import GraftError
from graft.experimental.tree.adapters.successors import start
from graft.experimental.tree.adapters.successors.writer import vocabulary_of
from graft.experimental.tree.successors import table
from graft.experimental.tree.successors.counting import count
from scripts.bench.replay.model import Target
from scripts.bench.replay.suffix import DRAFTS, with_suffixes
from scripts.bench.replay.trees import Replay
from tests.engines import (
    assert_same_logprobs,
    core_of,
    engine,
    engine_with,
    greedy,
    load_pair,
    proposals,
    random_prompts,
    runner_of,
)
from tests.probe import trees_of

pytestmark = pytest.mark.emulated

TREE, LENGTH = {"tree": "best-first", "nodes": 15}, 24


def seeded(count, temperature):
    return [
        SamplingParams(temperature=temperature, seed=seed, max_tokens=LENGTH, logprobs=1)
        for seed in range(count)
    ]


@pytest.fixture(scope="module")
def written(tmp_path_factory, request):
    """The target, three prompts, a table from answers to the others, and stock's answers."""
    name, _, texts, _ = load_pair(request.config.rootpath / "tests/pairs", "dense")
    path, target = tmp_path_factory.mktemp("successors") / "table", Target(name)
    with engine(name) as plain:
        prompts = [plain.llm.get_tokenizer().encode(text) for text in texts]
        vocabulary = vocabulary_of(plain.llm.model_config)
        expected = {t: plain.generate(texts[:3], seeded(3, t)) for t in (0, 0.7)}
    torch.manual_seed(0)
    table.save(count(target.write(8 * prompts[3:], 64, 0.8)), path, vocabulary)
    return name, target, prompts[:3], path, expected


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(start, "TOKENS", 24)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_tokens_are_the_same_in_fewer_steps_and_the_replay_agrees(written, temperature):
    name, target, prompts, path, expected = written
    with engine(name, settings=TREE | {"successors": path}) as tree:
        run = tree.generate([{"prompt_token_ids": p} for p in prompts], seeded(3, temperature))
    assert_same_logprobs(run, expected[temperature])
    load = (target, prompts, temperature, LENGTH, TREE["nodes"])
    answers = Replay(*load, table.load(path)).run()
    assert [each.tokens for each in answers] == run.tokens
    assert sum(each.steps for each in answers) == run.counts["drafts"]
    assert sum(each.steps for each in Replay(*load, None).run(answers)) > 1.2 * run.counts["drafts"]


def test_the_replay_of_suffix_decoding_agrees_with_stock(written):
    name, target, prompts, *_ = written
    answers = Replay(target, prompts[:1] * 2, 0, LENGTH, 1, None).run()
    speculation = {"method": "suffix", "num_speculative_tokens": DRAFTS}
    with engine(name, speculative_config=speculation, disable_log_stats=False) as stock:
        runs = [stock.generate([{"prompt_token_ids": prompts[0]}], seeded(1, 0)) for _ in answers]
    steps = [each.steps for each in with_suffixes(answers)]
    assert steps == [run.counts["drafts"] for run in runs] and steps[1] < steps[0]


@pytest.mark.parametrize("memory", [0, 1024])
def test_a_request_teaches_others_only_with_memory_and_within_its_salt(written, memory):
    name, _, prompts, path, _ = written
    settings = TREE | {"successors": path, "memory": memory}
    with engine(name, settings=settings) as tree:
        builder = trees_of(runner_of(tree)).step.builder
        shared, inherited, add = builder.successors.shared.clone(), [], builder.add_request

        def note(arrival):
            add(arrival)
            inherited.append(bool(builder.successors.own[arrival.slot].any()))

        with mock.patch.object(builder, "add_request", note):
            for salts in (["a"], ["b", "a"], ["c"]):
                some = [{"prompt_token_ids": prompts[0], "cache_salt": salt} for salt in salts]
                tree.generate(some[::-1], greedy(4))
        assert builder.successors.own.any() and torch.equal(builder.successors.shared, shared)
    assert inherited == [False, bool(memory), False, False]


def test_the_first_start_writes_a_table_that_later_ones_reuse(written, tmp_path):
    source, _, prompts, _, expected = written
    name = str(shutil.copytree(source, tmp_path / "model"))

    def starts(**settings):
        with (
            mock.patch.object(start, "_write", wraps=start._write) as write,
            engine(name, settings={"tree": "auto", "successors": "auto"} | settings) as tree,
        ):
            cache = core_of(tree).scheduler.kv_cache_manager.block_pool
            assert not len(cache.cached_block_hash_to_block)
            assert trees_of(runner_of(tree)).step.builder.successors.shared.any()
            run = tree.generate([{"prompt_token_ids": prompts[0]}], greedy(6))
            assert run.tokens[0] == expected[0].tokens[0][:6]
            assert tree.counters()["prefix_cache_queries"] == len(prompts[0])
            return write.call_count

    assert (starts(), starts()) == (1, 0)
    (cached,) = (tmp_path / "graft/successors").iterdir()
    cached.write_bytes(cached.read_bytes()[:-1] + b"?")
    assert starts(nodes=3) == 1
    assert table.load(cached).runs.size


def test_other_weights_in_the_same_folder_are_another_model(tmp_path):
    model = mock.Mock(model=str(tmp_path), model_weights="", revision=None)
    model.hf_config = mock.Mock(_commit_hash=None, to_json_string=lambda: "{}")
    (tmp_path / "model.safetensors").write_text("old")
    before = start._identity(model, "auto")
    assert start._identity(model, "auto") == before != start._identity(model, "dummy")
    (tmp_path / "model.safetensors").write_text("newer")
    assert start._identity(model, "auto") != before


def test_successors_continue_the_side_branches_of_a_chain_drafter(models):
    prompts, settings = random_prompts(9), TREE | {"successors": "auto"}
    with engine(models.dense) as plain:
        expected = plain.generate(prompts, greedy(8))
    with engine_with(models, "standalone", settings, depth=2) as tree:
        run, _ = proposals(tree, prompts, greedy(8))
        evidence = trees_of(runner_of(tree)).step.builder.evidence
        assert (evidence.tokens[evidence.kinds == 1][:, :23] >= 0).any()
    assert run.tokens == expected.tokens


def test_a_table_of_another_tokenizer_is_refused(written, tmp_path):
    name, _, _, path, _ = written
    table.save(table.load(path), tmp_path / "other", "another vocabulary")
    with pytest.raises(GraftError, match="another tokenizer"):
        engine(name, settings=TREE | {"successors": tmp_path / "other"}).__enter__()
