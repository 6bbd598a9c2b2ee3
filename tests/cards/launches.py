"""Every Triton kernel's launches, at the shapes of published models. No result is read."""

import contextlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

from graft.experimental.branch_draft.fork import fork
from graft.experimental.draft_trunc.marks import mark_dead
from graft.experimental.draft_trunc.prices import Experts
from graft.experimental.draft_trunc.threshold import best_threshold
from graft.experimental.tree.builders.best_first import build_best_first
from graft.experimental.tree.builders.calibration import Calibration, Evidence, learn
from graft.experimental.tree.builders.star import build_star
from graft.experimental.tree.builders.survival import Odds, predict_survival
from graft.experimental.tree.builders.tuned_kernel import Scratch, build_tuned
from graft.experimental.tree.candidates import hints, memory, sketches
from graft.experimental.tree.candidates.choices import Choices
from graft.experimental.tree.candidates.lookup import Lookup
from graft.experimental.tree.candidates.shortlist import noise_of
from graft.experimental.tree.candidates.successors import Successors
from graft.experimental.tree.layers import pools
from graft.experimental.tree.layers.attention.backend import Inputs, LayerSpec, Scales
from graft.experimental.tree.layers.attention.portable import TritonBackend
from graft.experimental.tree.layers.recurrent.advance import advance
from graft.experimental.tree.layers.recurrent.commit import Stack, commit
from graft.experimental.tree.layers.recurrent.kda import scan_kda
from graft.experimental.tree.layers.recurrent.sequences import Sequences
from graft.experimental.tree.layers.recurrent.tensors import Convolution, Recurrence, Rule
from graft.experimental.tree.layers.recurrent.windows import move_windows
from graft.experimental.tree.layers.sparse import select_on_paths
from graft.experimental.tree.noise import Noise
from graft.experimental.tree.sizing.shares import share_rows
from graft.experimental.tree.sizing.tally import count_drafts, tally_outcomes
from graft.experimental.tree.successors.table import Table
from graft.experimental.tree.verify.bad_words import BadWords, ban_bad_words
from graft.experimental.tree.verify.history import Text
from graft.experimental.tree.verify.masks import DeviceMasks, apply_masks
from graft.experimental.tree.verify.penalties import Penalties, apply_penalties
from graft.experimental.tree.verify.retrace import retrace
from graft.experimental.tree.verify.thinking import Thinking, force_thinking_ends
from graft.topk import portable
from scripts.bench.kernels import recurrent, stages
from scripts.bench.kernels.batch import PAGE, placed, random
from tests.branch_draft import test_assistant_kernel as assistant

REQUESTS, ROWS, VOCABULARY = 2, 64, 151936
CPU, FP8 = torch.device("cpu"), torch.float8_e4m3fn


def ints(*size, dtype=torch.int32):
    return torch.zeros(size, dtype=dtype)


def longs(*size):
    return ints(*size, dtype=torch.int64)


def batch_of(rows=ROWS):
    return placed(rows, 15, ints(REQUESTS, 256), context=1000, room=ROWS - 1)


def attention(heads, kv_heads, size, is_on_device=False, **more):
    (rows, trees), rope_dim = batch_of(), more.get("rope_dim", 0)
    if more.get("cache_dtype") in (FP8, torch.float8_e5m2):
        more["scales"] = Scales(*torch.ones(3, kv_heads))
    spec = LayerSpec(torch.device("cuda"), torch.bfloat16, heads, kv_heads, size, PAGE, 0.1, **more)
    width = size + (rope_dim or spec.value_size) + 8 * spec.is_scaled_by_token
    backend = TritonBackend(spec, trees)
    rows = rows._replace(is_on_device=is_on_device, has_sequences=is_on_device)
    inputs = Inputs(
        random(rows.num_tokens, heads, size),
        ints(4, kv_heads, PAGE, width, dtype=spec.cache_dtype or spec.dtype),
        random(rows.num_tokens, heads, spec.value_size),
        random(rows.num_tokens, heads, rope_dim) if rope_dim else None,
    )
    backend.run(inputs, rows, backend.plan(rows))
    if rope_dim:
        backend.add_nodes(inputs, rows, torch.zeros(heads, rows.num_tokens))


def benchmark(module, *arguments):
    with mock.patch.object(module, "microseconds_a_call", lambda work, calls=1: [work(0), 0][1]):
        module.measure(*arguments)


def mixer(rule, heads, decays):
    channels, tokens = 128 * (heads + 2 * rule.key_heads), REQUESTS * ROWS
    windows = (random(3, ROWS + 2, channels), random(REQUESTS, channels))
    gates, states = torch.zeros(tokens, heads, decays + 1), torch.zeros(3, heads, 128, 128)
    layer = Recurrence(rule, states, torch.zeros(heads), torch.zeros(heads * decays), None, gates)
    rows = (random(tokens, channels), random(tokens, heads * decays), random(tokens, heads))
    return Convolution(random(channels, 4), None, True, *windows), layer, rows


def sequences():
    convolution, layer, inputs = mixer(Rule(True, 16, 0, 2048, 4096), 32, 1)
    rows, trees = batch_of()
    batch = Sequences(rows, ints(REQUESTS, 2))
    move_windows(inputs[0], convolution, batch, trees)
    advance(*inputs, random(len(inputs[0]), 32, 128), layer, batch, trees)


def kda(nodes):
    convolution, layer, inputs = mixer(Rule(True, 8, 0, 1024, 2048), 8, 128)
    rows, trees = batch_of(nodes + 1)
    layer = layer._replace(least_log_decay=-5.0)
    scan_kda(*inputs, random(len(inputs[0]), 8, 128), layer, rows, trees)
    (stack,) = Stack.all_of([(convolution, layer, rows.block_table)])
    commit(stack, rows.query_start_loc, rows.seq_lens, ints(REQUESTS), PAGE, trees)


def indexers(key_dtype):
    rows, trees = batch_of()
    count, starts = rows.num_tokens, rows.query_start_loc
    scores, ends, ids = torch.zeros(count, 8192), ints(count, 1), ints(count, 2048)
    portable.select(scores, None, ends[:, 0], ids)
    select_on_paths(lambda *_: None, scores, ends, ids, 8192, starts, trees)
    cache = pools.PoolCache(4, random(3, 2, 68, 128), 64, random(count, 2, 128), longs(count, 3))
    keys, places = random(count, 128), longs(count)
    paths = pools.follow_paths(cache, keys, keys, places, places, ends, ids, starts, trees)
    queries, pooled = ints(count, 32, 128, dtype=key_dtype), ints(count, 128, dtype=key_dtype)
    pools.score_pools(scores, queries, scores[:, :32].clone(), pooled, scores[0], paths, cache)
    batch = SimpleNamespace(positions=places, query_start_loc=starts, tree_idx_mapping=places)
    batch.layout = SimpleNamespace(num_trees=REQUESTS)
    pools.accepted_chains(cache, batch, ints(REQUESTS), trees)


def builders():
    (rows, trees), slots = batch_of(), longs(REQUESTS)
    choices, starts = Choices.allocate((REQUESTS, 15, 32), CPU), rows.query_start_loc
    drafts, odds = build_best_first(choices, trees, slots), Odds.like(trees)
    build_star(choices, trees, slots)
    predict_survival(drafts, choices, torch.zeros(REQUESTS, 15), slots, trees, odds)
    shared = (odds.survival, slots, ints(REQUESTS, 3), 63, 64, 32, trees.depths, starts, starts)
    for groups in (None, ints(REQUESTS, 2)):
        share_rows(*shared, groups)
    best_threshold(odds.survival[0], ints(ROWS), 1, Experts(128, 8), 0.5)
    mark_dead(odds.survival[0], starts, slots, ints(ROWS), ints(ROWS).bool(), longs(1))
    count_drafts(longs(REQUESTS, 63), slots, starts)
    tally_outcomes(longs(3), slots, ints(REQUESTS), trees)
    branches = (slots, slots, torch.zeros(1, 2), ints(1, 15, 32), trees, choices, longs(4, 2))
    fork(*branches, 1, True)


def tuned_with_everything():
    (rows, trees), slots = batch_of(), longs(REQUESTS)
    lookup, answers = Lookup.allocate(REQUESTS, 1 << 15, CPU), memory.Memory.allocate(2, 4096, CPU)
    calibration, evidence, scratch = (
        Calibration.prior(CPU),
        Evidence.like(trees),
        Scratch.like(trees),
    )
    clues = sketches.GrammarSketches(sketches.Sketches.allocate(CPU), slots, slots)
    masks = (ints(8, VOCABULARY // 32), ints(REQUESTS, ROWS), ints(REQUESTS), rows.query_start_loc)
    text, counts = (ints(REQUESTS, 4096), ints(REQUESTS)), ints(REQUESTS)
    with mock.patch.object(torch.Tensor, "is_cuda", False):  # or else it pins memory
        memory.warm_up(answers)
    sketches.sketch(clues, scratch.hashes, *masks, slots, trees)
    hints.add_hints(lookup, hints.Hints(counts, ints(REQUESTS, 16)), *text, slots, counts)
    learn(calibration, evidence, lookup, counts, slots, slots, counts, trees, has_memory=True)
    state = (lookup, calibration, torch.zeros(REQUESTS), evidence, scratch, trees, slots)
    choices = Choices.allocate((REQUESTS, 15, 32), CPU)
    successors = Successors.allocate(trees, Noise(gumbel_noised_argmax, state[2], slots, False))
    with contextlib.suppress(RuntimeError):  # at the addresses that were never computed
        successors.share(Table(np.zeros((9, 4), np.int32), *np.zeros((2, 9, 15), np.int32)))
    successors.teach(random(2, VOCABULARY), scratch.hashes, masks[3], slots, counts, trees)
    build_tuned(choices, None, *state, 63, answers, grammar_sketches=clues, successors=successors)


def samplers():
    (rows, trees), slots, each = batch_of(), longs(REQUESTS), ints(REQUESTS)
    logits, by_row, text = torch.zeros(2, VOCABULARY), (slots, slots), Text(ints(2, 64), each, each)
    masks = DeviceMasks(ints(8, VOCABULARY // 32), ints(REQUESTS, ROWS), each)
    apply_masks(logits, masks, rows.query_start_loc, slots, trees)
    penalties = Penalties(*torch.zeros(3, 2), masks.bits, ints(2, VOCABULARY))
    apply_penalties(logits, *by_row, penalties, trees)
    ban_bad_words(logits, *by_row, BadWords(ints(2, 1024), ints(2, 129), each), 4, text, trees)
    force_thinking_ends(logits, *by_row, Thinking(*ints(6, 2)), text, trees)
    retrace(longs(REQUESTS, trees.size), each, slots, trees)
    noise_of(longs(2, 256), *by_row, Noise(gumbel_noised_argmax, torch.ones(2), slots, False))


def gemma_assistant():
    shape = assistant.REAL | {"layers": assistant.REAL["layers"][2:], "head": (256, 128, 32)}
    launch, batch, noise = assistant.prepare(CPU, torch.bfloat16, shape, [600], 4, 2, True)
    launch(batch, noise)


def for_card(capability):
    return {
        "Qwen3": partial(attention, 32, 8, 128),
        "Qwen3, any batch": partial(attention, 32, 8, 128, is_on_device=True),
        **{
            f"Qwen3.6, {dtype}": partial(attention, 24, 4, 256, cache_dtype=dtype)
            for dtype in (FP8, torch.float8_e5m2, torch.int8)
        },
        "Gemma-4": partial(attention, 32, 4, 512),
        "Llama 4": partial(attention, 40, 8, 128, chunk_size=8192),
        "MiMo-V2": partial(
            attention, 64, 8, 192, head_size_v=128, sliding_window=128, sinks=torch.zeros(64)
        ),
        "MLA": partial(attention, 16, 1, 512, rope_dim=64),
        "Qwen3.5": partial(benchmark, recurrent, "Qwen3.5", 1, ROWS),
        "Nemotron-H": partial(benchmark, recurrent, "Nemotron-H", 1, ROWS),
        "sequences": sequences,
        **{f"KDA, {nodes} nodes": partial(kda, nodes) for nodes in (15, 63)},
        "indexers": partial(indexers, FP8 if capability >= 89 else torch.bfloat16),
        "stages": partial(benchmark, stages, 63, 1.0),
        "builders": builders,
        "tuned": tuned_with_everything,
        "samplers": samplers,
        "Gemma-4's assistant": gemma_assistant,
    }
