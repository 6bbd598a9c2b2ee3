"""Each node's mask is the one that vLLM gives after the same tokens, without speculation."""

import functools
import math
import pickle
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from graft.experimental.tree.adapters.grammar.masker import TreeMasker
from graft.experimental.tree.grammar.allowance import MOST_SECONDS, Allowance
from graft.experimental.tree.grammar.messages import NO_MASK, pack
from tests.engines import with_settings
from tests.models import VOCABULARY
from tests.tree import reasoners
from tests.tree.random_trees import path_to, random_parents
from tests.tree.traffic import BACKENDS, grammars

pytestmark = [pytest.mark.emulated, pytest.mark.filterwarnings("ignore:max_rollback_tokens")]

NODES, END, B, G = 24, 0, 2, 7


@pytest.fixture(scope="module")
def config(models):
    with with_settings(tree="best-first", nodes=NODES):
        return EngineArgs(models.dense, tokenizer=models.json_tokenizer).create_engine_config()


class Grammars:
    """vLLM's own manager, and graft's masker beside it."""

    def __init__(self, config, backend, reasoner=None):
        self.stock, self.backend = StructuredOutputManager(config), backend
        self.stock.reasoner_cls, self.stock._use_async_grammar_compilation = reasoner, False
        self.masker = TreeMasker(config)
        self.masker.reasoner_cls, self.masker.gives_hints = reasoner, False
        self.masker.allowance.most = math.inf
        self.masker.workload.threads = 2

    def request(self, grammar, tokens=()):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**grammar))
        params.structured_outputs._backend = self.backend
        params.update_from_generation_config({}, END)
        request = Request("name", [1], params, None)
        self.stock.grammar_init(request)
        for token in tokens:
            self.advance(request, token)
        return request

    def advance(self, request, token):
        request.append_output_token_ids(token)
        assert self.stock.accept_tokens(request, [token])

    def allowed(self, request):
        return allowed_by(self.stock.grammar_bitmask({"": request}, [""], {})[0])

    def masks(self, requests, trees):
        drafts = {
            str(index): pack(torch.tensor(tokens[1:]).long(), torch.tensor(parents[1:])).tolist()
            for index, (parents, tokens) in enumerate(trees)
        }
        return self.masker.grammar_bitmask(
            dict(zip(drafts, requests, strict=True)), [*drafts], drafts
        )


def allowed_by(mask):
    return [token for token in range(VOCABULARY) if mask[0] >> token & 1]


def random_tree(generator, state):
    """Mostly of allowed tokens. `state` gives a path's allowed tokens, or None for no mask."""
    parents, tokens = random_parents(generator, generator.choice([0, 5, NODES, NODES]), 9), [-1]
    for parent in parents[1:]:
        allowed = state(tuple(tokens[node] for node in path_to(parents, parent)[1:]))
        is_wild = not allowed or generator.random() < 0.15
        tokens.append(generator.choice(range(-1, VOCABULARY) if is_wild else allowed))
    return parents, tokens


@pytest.mark.parametrize("reasoner", [None, "Letters", "TwoTokens", "Implicit"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_node_gets_the_mask_of_its_own_path(config, backend, reasoner):
    generator, seen = random.Random(f"{backend} {reasoner}"), set()
    engine = Grammars(config, backend, reasoner and getattr(reasoners, reasoner))
    kinds = grammars(backend)
    requests = [engine.request(grammar) for grammar in kinds]

    @functools.cache
    def replay(kind, tokens):
        request = engine.request(kinds[kind], tokens)
        structured = request.structured_output_request
        is_bound = bool(structured.reasoning_ended)
        return engine.allowed(request), structured.grammar.is_terminated(), is_bound

    def state(kind, text, path):
        if not path:
            return replay(kind, text)[0]
        if path[-1] not in (state(kind, text, path[:-1]) or ()):
            seen.add("forbidden")
            return None
        _, had_ended, was_bound = replay(kind, text)
        allowed, has_ended, is_bound = replay(kind, text + path)
        seen.update(["starts"] * (is_bound > was_bound), ["ends"] * (has_ended > had_ended))
        return None if has_ended > had_ended else allowed

    for step in range(10):
        states = [
            functools.partial(state, kind, tuple(request.output_token_ids))
            for kind, request in enumerate(requests)
        ]
        trees = [random_tree(generator, each) for each in states]
        masks = engine.masks(requests, trees)
        if step % 2:  # as for a worker in another process
            masks = pickle.loads(pickle.dumps(masks))
            assert set(masks.of_node.flat) - {NO_MASK} == set(range(len(masks.bits)))
        for request, expected, (parents, tokens), rows in zip(
            requests, states, trees, masks.of_node, strict=True
        ):
            for node in range(len(parents)):
                path = tuple(tokens[each] for each in path_to(parents, node)[1:])
                found = None if rows[node] == NO_MASK else allowed_by(masks.bits[rows[node]])
                is_free = request.structured_output_request.grammar.is_terminated() and -1 in path
                assert is_free or found == expected(path), (request.sampling_params, path)
            assert (rows[len(parents) :] == NO_MASK).all()
            engine.advance(request, generator.choice(expected(())))
            for token in (B, G) if step == 4 else ():  # enough reasoning
                if not request.structured_output_request.reasoning_ended:
                    engine.advance(request, token)
    assert seen >= {"forbidden", "ends", "starts"}


@pytest.mark.parametrize("reasoner", [None, reasoners.Letters])
@pytest.mark.parametrize("backend", BACKENDS)
def test_with_no_time_left_only_the_root_gets_a_mask(config, backend, reasoner):
    engine = Grammars(config, backend, reasoner)
    request, chain = engine.request({"regex": "b{3}g"}), ([0, 0, 1, 2], [-1, B, B, B])
    with mock.patch.object(engine.masker.allowance, "seconds", lambda: 1e-12):
        masks = engine.masks([request], [chain])
    assert masks.of_node.tolist() == [[0, NO_MASK, NO_MASK, NO_MASK]]
    assert allowed_by(masks.bits[0]) == engine.allowed(request)
    assert (engine.masks([request], [chain]).of_node != NO_MASK).all()


def test_the_allowance_is_a_quarter_of_a_usual_step_whatever_the_idle_and_empty_steps(config):
    ends = np.cumsum([0.01] * 10 + [60] + [0.01] * 4 + [60]).tolist()
    masker = TreeMasker(config)
    masker.allowance = Allowance(clock=iter(ends).__next__)
    for _ in ends:
        assert masker.allowance.seconds() == MOST_SECONDS
        for tokens in (1, 0, 0):
            masker.see_result(SimpleNamespace(total_num_scheduled_tokens=tokens), {})
    assert masker.allowance.seconds() == pytest.approx(0.0025)


def test_slow_steps_do_not_raise_the_allowance_past_its_limit():
    allowance = Allowance(clock=iter(range(20)).__next__)
    for _ in range(20):
        allowance.count_step()
    assert allowance.seconds() == MOST_SECONDS
