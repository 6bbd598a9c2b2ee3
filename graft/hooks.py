"""What patched vLLM calls. Each hook has the name of its script in patches/.

With no experiment on, none of them does anything.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graft import experiments
from graft.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor
    from vllm import SamplingParams
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def configure(config: VllmConfig) -> None:
    """Read the settings, and store them in the configuration, which every rank receives."""
    # vLLM also builds empty configurations, and copies of the real one.
    if config.model_config is None or _stored(config):
        return
    settings = Settings.read()
    experiments.require_ready(settings)
    for experiment in experiments.turned_on(settings):
        experiment.register()  # VLLM_PLUGINS may have left our plugin out
        experiment.configure(config, settings)
        config.additional_config = {**config.additional_config, "graft": settings.given()}


def admit(config: VllmConfig, params: SamplingParams | None) -> None:
    if params is not None:
        for experiment in _turned_on(config):
            experiment.admit(params)


def attach(runner: GPUModelRunner) -> None:
    runner.graft_steps = [each.attach(runner) for each in _turned_on(runner.vllm_config)]


def before_forward(runner: GPUModelRunner, batch: InputBatch, slot_mappings: Tensor) -> None:
    for step in runner.graft_steps:
        step.before_forward(batch, slot_mappings)


def attend(
    layer: Attention, query: Tensor, key: Tensor, value: Tensor, metadata: Any, output: Tensor
) -> bool:
    """True if the function that an experiment set as `layer.graft_attend` has filled `output`."""
    function = vars(layer).get("graft_attend")
    return function is not None and function(layer, query, key, value, metadata, output)


def after_sample(
    runner: GPUModelRunner,
    batch: InputBatch,
    num_sampled: Tensor,
    hidden_states: Tensor,
    aux_hidden_states: list[Tensor] | None,
) -> None:
    for step in runner.graft_steps:
        step.after_sample(batch, num_sampled, hidden_states, aux_hidden_states)


def topk_is_replaced(selector: SparseIndexerTopk) -> bool:
    return "graft_topk" in vars(selector)


def topk_prefill(
    selector: SparseIndexerTopk,
    scores: Tensor,
    starts: Tensor | None,
    ends: Tensor,
    out: Tensor,
    k: int,
) -> bool:
    """True if the function that was set as `selector.graft_topk` has filled `out`."""
    if not topk_is_replaced(selector):
        return False
    rows = len(scores)
    selector.graft_topk(
        scores, starts if starts is None else starts[:rows], ends[:rows], out[:rows, :k]
    )
    return True


def topk_decode(
    selector: SparseIndexerTopk, scores: Tensor, lengths: Tensor, next_n: int, out: Tensor, k: int
) -> bool:
    return topk_is_replaced(selector) and topk_prefill(
        selector, scores, None, selector._row_ends(lengths, next_n, len(scores)), out, k
    )


def _stored(config: VllmConfig) -> dict[str, Any]:
    extra = config.additional_config
    return extra.get("graft", {}) if isinstance(extra, dict) else {}


def _turned_on(config: VllmConfig) -> list[experiments.Experiment]:
    stored = _stored(config)
    return experiments.turned_on(Settings(**stored)) if stored else []
