"""--memory in the engine."""

import importlib
import random
import secrets

import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from graft.errors import GraftError
from graft.experimental.tree.adapters import answers
from graft.experimental.tree.candidates import memory
from graft.experimental.tree.shape import Shape
from graft.settings import Settings
from tests.engines import assert_same_logprobs, engine, greedy, load_pair, random_prompts
from tests.probe import trees_of
from tests.tree.recalls import Recalls

pytestmark = pytest.mark.emulated

MEMORY = {"tree": "best-first", "nodes": 7, "memory": 1024}


@pytest.fixture(autouse=True)
def seeded_owners(monkeypatch):
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)


def test_a_repeated_answer_takes_fewer_steps_and_has_the_same_tokens(pairs):
    target, drafter, prompts, _ = load_pair(pairs, "dense")
    sampled = SamplingParams(seed=1, max_tokens=17, logprobs=1, ignore_eos=True)
    prompts, params = prompts[:2], [greedy(17, logprobs=1), sampled]
    with engine(target) as plain:
        expected = plain.generate(prompts, params)
    with engine(target, drafter, settings=MEMORY) as tree:
        recalls = Recalls(tree)
        first, (offered, _) = tree.generate(prompts, params), recalls.take()
        again, (_, accepted) = tree.generate(prompts, params), recalls.take()
    assert_same_logprobs(first, expected)
    assert_same_logprobs(again, expected)
    assert offered.total() == 0 and accepted >= 12
    assert again.tokens_per_step > 1.5 * first.tokens_per_step


def test_only_the_same_salt_and_lora_recall_an_answer_in_a_slot_that_all_reuse(models):
    [prompt], adapter = random_prompts(3), LoRARequest("adapter", 1, models.lora)
    owners = [("a", None), ("b", None), (None, None), ("a", adapter)]
    with engine(models.dense, settings=MEMORY | {"nodes": 3}, enable_lora=True) as tree:
        recalls, slots = Recalls(tree), set()
        for has_answered in (False, True):
            for salt, lora in owners:
                salted = prompt | ({"cache_salt": salt} if salt else {})
                tree.generate([salted], greedy(5), lora_request=lora)
                offered, _ = recalls.take()
                assert (offered.total() > 0) == has_answered, (salt, lora)
                slots |= offered.keys()
    assert len(slots) == 1


def test_it_holds_what_was_delivered_and_nothing_from_warm_up(models, monkeypatch):
    seen, memorize = [], memory.memorize

    def recording(table, new):
        seen.extend(each.tokens for each in new)
        memorize(table, new)

    monkeypatch.setattr(memory, "memorize", recording)
    monkeypatch.setattr("graft.experimental.tree.builders.tuned.memorize", recording)
    [prompt] = random_prompts(3)
    with engine(models.dense, settings=MEMORY | {"nodes": 3}, max_num_seqs=1) as tree:
        worker = tree.llm.llm_engine.model_executor.driver_worker
        warmup = importlib.import_module("vllm.v1.worker.gpu.warmup")  # after the emulator is up
        warmup.warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)
        assert seen and not trees_of(worker.model_runner).step.builder.memory.table.any()
        seen.clear()
        [answer] = tree.generate([prompt], greedy(6)).tokens
        tree.generate([prompt], greedy(1))
    assert seen == [[-1] * 5 + prompt["prompt_token_ids"] + answer]


def test_two_tensor_parallel_ranks_remember_alike(models, forked_ranks):
    def state(worker):
        tuned = trees_of(worker.model_runner).step.builder
        return [each.tolist() for each in (tuned.memory.table, tuned.trees.tokens)]

    prompts = random_prompts(3, 9)
    params = SamplingParams(seed=1, temperature=2, max_tokens=9, ignore_eos=True)
    with engine(models.dense, settings=MEMORY, tensor_parallel_size=2) as tree:
        first, again = tree.generate(prompts, params), tree.generate(prompts, params)
        states = tree.llm.collective_rpc(state)
    assert again.tokens == first.tokens and again.tokens_per_step > 1.5 * first.tokens_per_step
    assert states[0] == states[1]


def test_a_forgotten_owners_number_is_never_given_again(monkeypatch):
    monkeypatch.setattr(answers, "MAX_OWNERS", 2)
    owners = answers.Owners()

    def number(salt, lora=None):
        return owners.of(Request("0", [1], greedy(), None, cache_salt=salt, lora_request=lora))

    a, b, a_again, c, a_still, new_b = map(number, "abacab")
    reloaded = [number("a", LoRARequest("same name", index, "path")) for index in (1, 2)]
    assert a == a_again == a_still and len({a, b, c, new_b, *reloaded}) == 6
    assert len(owners.numbers) == 2


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"tree": None, "nodes": None}, "does nothing without --tree"),
        ({"tree": "star"}, "does nothing with --tree star"),
        ({"tree": "branches"}, "does nothing with --tree branches"),
        ({"scores": "drafter"}, "does nothing with --scores drafter"),
        ({"memory": 1}, "counts tokens, and needs at least 256"),
        ({"memory": 2**23 + 1}, "from 0 to 8388608"),
    ],
)
def test_it_is_refused_where_it_would_do_nothing(flags, reason):
    with pytest.raises(GraftError, match=reason):
        Shape.of(Settings.read(MEMORY | flags, {}), depth=4, can_branch=True)


def test_0_turns_it_off_for_any_tree():
    assert Shape.of(Settings(tree="star", memory=0), depth=4).memory == 0
