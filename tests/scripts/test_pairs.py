"""Training a pair, and inflating one to each shape at a size that a CPU can run."""

import dataclasses
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from graft.errors import GraftError
from scripts.bench.__main__ import main
from scripts.bench.machine import ROOT
from scripts.make_pairs import inflate, sizes, widen
from scripts.make_pairs.checkpoints import load
from scripts.make_pairs.target import Target
from tests.engines import engine, greedy, load_pair, thorough

PAIRS = ROOT / "tests/pairs"
# No size is a power of two times the small pair's, unless it has to be.
NARROW = {"hidden_size": 192, "intermediate_size": 320, "vocab_size": 512}
NARROW |= {"num_attention_heads": 6, "num_key_value_heads": 2}
CHANGES = {
    "dense": ({"num_hidden_layers": 4, "head_dim": 64}, [0, 2, 3]),
    "hybrid": (
        {"num_hidden_layers": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
        [3, 7],
    ),
    "moe": ({"num_hidden_layers": 3, "num_experts": 10, "moe_intermediate_size": 192}, [0, 2]),
}


@pytest.fixture(autouse=True)
def narrow_shapes(monkeypatch):
    for name, (changes, taps) in CHANGES.items():
        target, drafter, _ = inflate.SHAPES[name]
        drafter = drafter | NARROW | {"num_hidden_layers": 3}
        monkeypatch.setitem(
            inflate.SHAPES, name, inflate.Shape(target | NARROW | changes, drafter, taps)
        )


def inflated(folder, shape):
    main(["pair", str(folder), "--shapes", shape, "--source", str(PAIRS / "dense")])
    return folder / shape


def test_a_matrix_that_reads_uneven_copies_is_exact_in_bfloat16():
    weight, sources = torch.randn(5, 4).bfloat16().float(), widen.copies(4, 23)
    wide = widen.read(weight, sources).bfloat16().float()
    assert torch.equal(torch.zeros(5, 4).index_add(1, sources, wide), weight)


@pytest.mark.emulated
@pytest.mark.parametrize("shape", CHANGES)
def test_an_inflated_target_computes_what_the_small_one_does(tmp_path, shape):
    folder = inflated(tmp_path, shape) / "target"
    large, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    tokenizer, (_, _, prompts, expected) = (
        AutoTokenizer.from_pretrained(folder),
        load_pair(PAIRS, "dense"),
    )
    assert len(tokenizer) == NARROW["vocab_size"]
    tokens = torch.tensor([tokenizer.encode(prompts[0]) + expected["greedy_token_ids"][0]])
    wanted = load(Target, PAIRS / "dense/target")(tokens).logits.log_softmax(-1)
    with torch.no_grad():
        found = large(tokens).logits.log_softmax(-1)
    # The hybrid stores its norms' weights less one, which bfloat16 rounds.
    tolerance = 0.03 if shape == "hybrid" else 1e-3
    torch.testing.assert_close(found[..., : wanted.shape[-1]], wanted, atol=tolerance, rtol=0)


@pytest.mark.emulated
@pytest.mark.parametrize("shape", ["dense", thorough("hybrid"), thorough("moe")])
def test_vllm_accepts_the_same_drafts_from_an_inflated_pair(tmp_path, shape):
    pair, (_, _, prompts, expected) = inflated(tmp_path, shape), load_pair(PAIRS, "dense")
    gains = expected["chain-15"]["tokens_each_step"][0][:8]
    with engine(str(pair / "target"), str(pair / "dflash"), max_num_seqs=1) as chain:
        run = chain.generate(prompts[:1], greedy(1 + sum(gains)))
    assert run.tokens == [expected["greedy_token_ids"][0][: 1 + sum(gains)]]
    assert run.counts["drafts"] == len(gains) < sum(gains)


def test_it_trains_both_small_pairs_once_and_never_overwrites_an_inflated_one(
    tmp_path, monkeypatch
):
    brief = {"window": 48, "batch": 2, "target_steps": 1, "drafter_steps": 1, "samples": 2}
    monkeypatch.setattr(
        sizes, "SMALL", dataclasses.replace(sizes.SMALL, packages=("tqdm",), **brief)
    )
    target, drafter, _ = inflate.SHAPES["dense"]
    wide = {
        "hidden_size": 256,
        "intermediate_size": 512,
        "vocab_size": 2100,
        "num_hidden_layers": 4,
    }
    inflate.SHAPES["dense"] = inflate.Shape(target | wide, drafter | wide, [0, 1, 2, 3])
    main(["pair", str(tmp_path), "--shapes"])
    for name in ("dense", "moe"):
        small = load(Target, tmp_path / "small" / name / "target")
        assert round(sum(map(torch.numel, small.parameters())), -5) == 2_900_000
    monkeypatch.delattr(sizes, "SMALL")
    main(["pair", str(tmp_path)])
    assert json.loads((tmp_path / "dense/target/config.json").read_text())["vocab_size"] == 2100
    with pytest.raises(GraftError, match="already holds a pair"):
        main(["pair", str(tmp_path)])


@pytest.mark.parametrize(
    ("source", "cause"), [("moe", "not a dense Qwen3"), ("", "has no target/")]
)
def test_a_pair_that_cannot_be_inflated_is_refused_with_the_cause(tmp_path, source, cause):
    with pytest.raises(GraftError, match=cause):
        main(["pair", str(tmp_path), "--source", str(PAIRS / source)])
