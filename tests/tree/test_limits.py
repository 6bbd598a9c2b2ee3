"""What a tree cannot serve stops the boot, with the reason."""

from collections import Counter
from types import SimpleNamespace

import pytest
import transformers
from vllm import EngineArgs
from vllm.config import CacheConfig, CompilationConfig
from vllm.v1.worker.gpu import warmup

from graft.engine import graph_limits as graphs
from graft.errors import GraftError
from graft.experimental.tree.adapters.graphs import fewer
from graft.experimental.tree.adapters.support import warm_up_len
from graft.experimental.tree.shape import Shape
from graft.settings import Settings
from tests.engines import engine, with_settings
from tests.models import SHAPE

pytestmark = pytest.mark.emulated


def configure(model, drafter, tree="star", speculation=None, **arguments):
    """No weights are loaded."""
    chain = {"method": "draft_model", "model": drafter, "num_speculative_tokens": 3}
    spec = drafter and chain | (speculation or {})
    with with_settings(tree=tree):
        return EngineArgs(model, speculative_config=spec, **arguments).create_engine_config()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (
            {"pipeline_parallel_size": 2, "kv_offloading_size": 1},
            "--pipeline-parallel-size with a KV connector",
        ),
        ({"pipeline_parallel_size": 2, "async_scheduling": False}, "out --no-async-scheduling"),
        ({"kv_cache_dtype": "int4_per_token_head"}, "a KV cache in int4_per_token_head"),
        ({"prefill_context_parallel_size": 2}, "--prefill-context-parallel-size"),
        ({"max_num_batched_tokens": 12, "max_num_seqs": 1}, "Raise --max-num-batched-tokens"),
        ({"speculation": {"draft_sample_method": "probabilistic"}}, "draft_sample_method"),
        ({"speculation": {"enable_adaptive_verification": True}}, "enable_adaptive_verification"),
        (
            {"speculation": {"method": "ngram", "model": None}},
            "of the kind Ngram.*give --tree auto",
        ),
        ({"attention_config": {"hisparse_config": {"auto_total_host_mem_gib": 1}}}, "HiSparse"),
        ({"speculation": {"prefill_skip_draft_verification": True}}, "prefill_skip_draft_verif"),
        ({"compilation_config": {"pass_config": {"fuse_attn_quant": True}}}, "fuse_attn_quant"),
        ({"attention_config": {"use_non_causal": True}}, "use_non_causal"),
    ],
)
def test_settings_are_refused_before_weights_load(models, arguments, reason):
    with pytest.raises(ValueError, match=reason):
        configure(models.dense, models.standalone, **arguments)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_num_seqs": 2}, 67),
        ({"max_num_seqs": 1}, 34),
        ({"max_num_seqs": 2, "max_num_batched_tokens": 35}, 34),
        ({"max_num_seqs": 2, "max_num_batched_tokens": 36}, 67),
    ],
)
def test_the_length_of_the_gpus_warm_up_is_known(models, limits, expected):
    settings, computed = {"tree": "best-first", "nodes": 15}, Counter()
    with engine(models.dense, models.standalone, None, settings, **limits) as tree:
        worker = tree.llm.llm_engine.model_executor.driver_worker

        def execute(scheduled):
            computed.update(scheduled.num_scheduled_tokens)
            return worker.execute_model(scheduled)

        warmup._warmup_kernels(worker.model_runner, execute, worker.sample_tokens)
        assert max(computed.values()) == warm_up_len(worker.vllm_config) == expected


def test_auto_is_refused_or_dropped_beside_a_schedule_of_the_users(models):
    schedule = {"num_speculative_tokens_per_batch_size": [(1, 4, 3)]}
    config = configure(models.dense, models.standalone, speculation=schedule)
    assert config.additional_config["graft"]["nodes"] == 12
    with with_settings(nodes="auto"), pytest.raises(ValueError, match="Give --nodes a number"):
        configure(models.dense, models.standalone, speculation=schedule)


def test_no_clock_decides_where_each_rank_has_its_own_scheduler(models, monkeypatch, tmp_path):
    """The ranks would run steps of different sizes, and wait for each other for ever."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # vLLM sets it
    torchrun = {"distributed_executor_backend": "external_launcher", "tensor_parallel_size": 2}
    config = configure(models.dense, None, "best-first", **torchrun)
    assert config.additional_config["graft"]["nodes"] == 63
    for settings in ({"nodes": "auto"}, {"successors": "auto"}, {"control": tmp_path / "control"}):
        with with_settings(**settings), pytest.raises(ValueError, match="external_launcher"):
            configure(models.dense, None, "best-first", **torchrun)


def test_auto_has_decode_graphs_at_every_size(models, tmp_path):
    config = configure(models.dense, models.standalone, "best-first", max_num_seqs=100)
    expected = {1: 100, 2: 100, 4: 100, 8: 100, 16: 100, 32: 64, 64: 32}
    assert config.get_decode_cudagraph_query_lens(64) == expected
    deeper = {"max_num_seqs": 100, "speculation": {"num_speculative_tokens": 4}}
    with with_settings(control=tmp_path / "control"):
        config = configure(models.dense, models.standalone, "best-first", **deeper)
    assert config.get_decode_cudagraph_query_lens(64) == expected | {5: 100}  # the chain of 4


def test_beside_graphs_for_any_batch_only_equal_trees_have_their_own(models):
    config = configure(models.dense, models.standalone, "best-first", max_num_seqs=100)
    expected = {1: 64, 2: 1, 4: 1, 8: 1, 16: 1, 32: 1, 64: 32}
    assert fewer(config.get_decode_cudagraph_query_lens(64)) == expected
    assert fewer({64: 100}) == {64: 100}


@pytest.mark.parametrize("is_text_only", [True, False])
def test_a_model_that_takes_images_may_ask_for_whole_graphs(models, is_text_only):
    full = {"compilation_config": {"cudagraph_mode": "FULL"}}
    assert configure(models.gemma3, models.for_gemmas, language_model_only=is_text_only, **full)


def test_a_star_needs_a_drafter(models):
    with pytest.raises(ValueError, match="--tree needs a drafter"):
        configure(models.dense, None)


def test_a_standalone_drafter_with_mla_is_refused(models):
    with pytest.raises(ValueError, match="a standalone drafter with MLA"):
        configure(models.latent_with_mtp, models.glm_lite)


def test_mla_gets_smaller_trees_by_default(models):
    config = configure(models.latent_with_mtp, models.standalone, "best-first")
    assert config.additional_config["graft"]["max_nodes"] == 15


@pytest.mark.parametrize(
    ("drafter", "arguments", "reason"),
    [
        ("nemotron_h", {}, "a standalone drafter with recurrent layers"),
        ("standalone", {"use_replayssm": True}, "replayssm"),
        ("standalone", {"mamba_ssm_cache_dtype": "int8"}, "--mamba-ssm-cache-dtype int8"),
        ("standalone", {"cpu_offload_gb": 1}, "--cpu-offload-gb"),
    ],
)
def test_settings_are_refused_beside_recurrent_layers(models, drafter, arguments, reason):
    with pytest.raises(ValueError, match=f"Trees do not work with .*{reason}"):
        configure(models.nemotron_h, getattr(models, drafter), **arguments)


def test_alibi_is_refused_once_the_layers_exist_and_before_weights_load(models, tmp_path):
    config = transformers.BloomConfig(vocab_size=SHAPE["vocab_size"], hidden_size=64, n_head=2)
    config.architectures = ["BloomForCausalLM"]
    config.save_pretrained(tmp_path)
    start = engine(
        str(tmp_path), models.standalone, None, {"tree": "star"}, skip_tokenizer_init=True
    )
    with pytest.raises(GraftError, match="ALiBi"), start:
        pass


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"tree": "best-first"}, (5, 63)),
        ({"tree": "star"}, (5, 20)),
        ({"tree": "star", "width": 2}, (5, 10)),
        ({"tree": "star", "nodes": 255}, (5, 255)),
        ({"tree": "star", "nodes": 3}, (3, 3)),
    ],
)
def test_depth_and_nodes_follow_the_settings(settings, expected):
    shape = Shape.of(Settings(**settings), depth=5)
    assert (shape.depth, shape.nodes) == expected


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"tree": "best-first", "width": 2}, "--width shapes a star"),
        ({"tree": "star", "nodes": 9, "max_nodes": 15}, "--max-nodes limits --nodes auto"),
        ({"tree": "star", "width": 60}, "300 nodes, and the limit is 255"),
        ({"tree": "star", "width": 2, "nodes": 11}, "cannot fill 11 nodes"),
    ],
)
def test_impossible_shapes_are_refused(settings, reason):
    with pytest.raises(GraftError, match=reason):
        Shape.of(Settings(**settings), depth=5)


@pytest.mark.parametrize(
    ("gib", "share", "limits"),
    [
        (80, None, (512, None)),
        (180, None, (512, None)),
        (22, None, (32, 256)),
        (80, 0.3, (32, 256)),
    ],
)
def test_a_small_gpu_gets_fewer_decode_graphs(monkeypatch, gib, share, limits):
    gpu = SimpleNamespace(is_cuda=lambda: True, get_device_total_memory=lambda: gib << 30)
    own = 8192 if gib > 100 else None  # as on Blackwell
    gpu.get_cudagraph_capture_defaults = lambda config: SimpleNamespace(max_prefill_tokens=own)
    monkeypatch.setattr(graphs, "current_platform", gpu)
    sizes = CompilationConfig()
    config = SimpleNamespace(
        compilation_config=sizes,
        cache_config=CacheConfig(gpu_memory_utilization=share),
        parallel_config=SimpleNamespace(data_parallel_size=1),
    )
    graphs.limit_graphs(config, 1, graphs.is_small_gpu(config))
    most = (sizes.max_decode_cudagraph_capture_requests, sizes.max_decode_cudagraph_capture_tokens)
    assert most == limits
    assert sizes.max_prefill_cudagraph_capture_tokens == (limits[1] or own or 2048)
