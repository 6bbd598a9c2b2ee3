"""A vLLM worker extension that shows which paths the steps took."""

from unittest.mock import Mock

import psutil
import torch
import triton
from vllm.config import set_current_vllm_config

import scripts.lib.random_weights  # noqa: F401  (registers its load format)
import tests.loaders  # noqa: F401
from graft.control.parser import values_of
from graft.engine.state import RunnerState, SelectorState
from graft.experimental.tree.layers.attention.hopper import HopperBackend
from graft.experimental.tree.sizing.budget import Budget
from graft.experiments import StepHooks

_LAUNCH = HopperBackend.launch


def trees_of(runner):
    """The model runner's `TreeRunner`, or None if it has no trees."""
    return next(iter(RunnerState.of(runner).kept.values()), None)


class Probe:
    def start_probe(self):
        runner = self.model_runner
        self.recorder = Recorder(runner)
        RunnerState.of(runner).steps.append(self.recorder)

    def spread_weights(self):
        """vLLM's dummy weights are so small that rounding changes nothing."""
        torch.manual_seed(0)
        for name, weight in self.model_runner.model.named_parameters():
            if weight.itemsize == 1 or "weight_scale" in name or not weight.is_floating_point():
                continue  # quantized ones span their range already
            if weight.dim() > 1:
                weight.data.normal_(0, 0.02)
            else:
                weight.data.fill_(0 if "bias" in name else 1)

    def amplify_latent_attention(self, gain):
        """Otherwise a wrong key moves a logprob less than rounding does."""
        torch.manual_seed(0)
        for layer in self.model_runner.model.modules():
            if all(hasattr(layer, name) for name in ("q_b_proj", "kv_b_proj", "o_proj")):
                layer.o_proj.weight.data.normal_(0, 0.02 * gain)

    def spread_drafter_weights(self):
        runner = self.model_runner
        if runner.speculator is None:  # on an earlier stage of a pipeline
            return
        shared = {weight.data_ptr() for weight in runner.model.parameters()}
        generator = torch.Generator().manual_seed(0)
        for name, weight in runner.speculator.model.named_parameters():
            if weight.data_ptr() not in shared and weight.is_floating_point():
                values = 0.15 * torch.randn(weight.shape, generator=generator)
                weight.data.copy_(values + ("norm" in name))

    def watch_selections(self):
        with set_current_vllm_config(self.vllm_config):
            self.selector = state = SelectorState.of()
        state.topk, state.select_blocks = Mock(wraps=state.topk), Mock(wraps=state.select_blocks)

    def selections(self):
        """The calls of the stable top-k since `watch_selections`, outside of CUDA graphs."""
        return self.selector.topk.call_count + self.selector.select_blocks.call_count

    def choose_nodes(self, nodes):
        """Has `--nodes auto` choose that size. The scheduler must be in this process."""
        Budget.choose = lambda budget, batch, cap: min(nodes, cap)

    def memory_mib(self):
        sizes = (torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
        return [size >> 20 for size in (*sizes, psutil.Process().memory_info().rss)]

    def expert_places(self):
        (model,) = self.model_runner.eplb_state.model_states.values()
        return model.physical_to_logical_map.tolist()

    def drafter_dtype(self):
        return str(self.model_runner.speculator.dtype)

    def drafter_weights(self):
        drafter = self.model_runner.speculator.model
        layers = (drafter.lm_head, drafter.model.layers[0].mlp.down_proj)
        return sorted({str(layer.weight.dtype) for layer in layers})

    def has_fused_context(self):
        return self.model_runner.speculator.model.model._fused_kv_weight is not None

    def graph_times(self, sizes):
        from graft.experimental.tree.adapters.boot_timing import time_in_worker

        return time_in_worker(self, sizes)

    def captured_stages(self):
        return sorted({name for name, *_ in trees_of(self.model_runner).step.graphs.graphs})

    def add_drift(self):
        """Moves the second rank's scores, and so its trees and its shares of a step's rows."""
        drafter = self.model_runner.speculator
        rank = drafter.rank
        if self.rank == 1:
            drafter.rank = lambda logits, *rest: rank(logits + torch.randn_like(logits), *rest)

    def fast_paths(self):
        runner, drafter = self.model_runner, self.model_runner.speculator
        graphs = drafter.query_cudagraph_manager.graphs
        return {
            "graphs": runner.compilation_config.cudagraph_mode.name,
            "async scheduling": runner.scheduler_config.async_scheduling,
            "tuned scores": trees_of(runner).step.builder.survival is not None,
            "backlog": drafter.can_defer,
            "drafter's graphs": bool(drafter.backlog.graphs and graphs),
        }

    def take_counts(self):
        from vllm.utils.gpu_sync_debug import gpu_sync_allowed

        with gpu_sync_allowed():
            return self.recorder.take_counts()


def _count_unequal(shares):
    return sum(int(rows.max() - rows.min()) > 1 for rows in shares)


class Recorder(StepHooks):
    def __init__(self, runner):
        self.speculator, owner = runner.speculator, trees_of(runner)
        self.trees = owner and owner.trees
        self.steps, self.cuts, self.sizes, self.is_mixed = [], [], set(), False
        self.graph_replays = self.mixed_replays = self.plain_replays = 0
        self.shares, self.replayed_shares, self.is_ragged = [], [], False
        replay = runner.cudagraph_manager.run_fullgraph
        twins = getattr(runner.cudagraph_manager, "plain_twins", {})

        def counted_replay(descriptor):
            self.graph_replays += 1
            self.mixed_replays += self.is_mixed
            self.plain_replays += descriptor in twins.values()
            self.replayed_shares += self.shares[-1:] * self.is_ragged
            return replay(descriptor)

        runner.cudagraph_manager.run_fullgraph = counted_replay
        self.hopper_launches = 0
        HopperBackend.launch = lambda *arguments: self.launch_on_hopper(*arguments)
        self.compiled = []
        triton.knobs.runtime.jit_post_compile_hook = self.note_compilation

    def launch_on_hopper(self, *arguments):
        self.hopper_launches += 1
        _LAUNCH(*arguments)

    def note_compilation(self, *, fn, **details):
        if fn.module.startswith("graft."):
            self.compiled.append(fn.name)

    def see_batch(self, batch, slot_mappings, settings):
        self.is_mixed = batch.has_prefill and batch.num_draft_tokens > 0
        self.is_ragged = False
        if batch.num_draft_tokens:
            if batch.num_draft_tokens < (offered := batch.num_draft_tokens_per_req).sum():
                self.is_ragged = True
                self.shares.append(batch.cu_num_logits.diff()[: (offered > 0).sum()])
            self.sizes.add(int(batch.num_draft_tokens_per_req.max()))
            self.cuts.append((settings, batch.is_padding[: batch.num_tokens].clone()))

    def after_sample(self, batch, num_sampled, hidden_states, aux_hidden_states):
        if self.trees is not None and batch.num_draft_tokens:
            paths = self.trees.paths[batch.idx_mapping]
            self.steps.append((paths, num_sampled.clone(), batch.req_ids, batch.has_prefill))

    def take_counts(self):
        on_side_branches = [
            name
            for paths, lengths, names, _ in self.steps
            for path, length, name in zip(paths.cpu(), lengths.tolist(), names, strict=True)
            if not torch.equal(path[:length], torch.arange(length, dtype=path.dtype))
        ]
        counts = {
            "sizes": self.sizes,
            "tree_steps": len(self.steps),
            "mixed_steps": sum(has_prefill for *_, has_prefill in self.steps),
            "dead_rows": [dead.tolist() for _, dead in self.cuts],
            "controls": [settings and values_of(settings) for settings, _ in self.cuts],
            "compiled_after_boot": [*self.compiled],
            "graph_replays": self.graph_replays,
            "mixed_replays": self.mixed_replays,
            "plain_replays": self.plain_replays,
            "ragged_steps": _count_unequal(self.shares),
            "ragged_replays": _count_unequal(self.replayed_shares),
            "hopper_launches": self.hopper_launches,
            "draft_paths": dict(getattr(self.speculator, "steps", {})),
            "side_branches": len(on_side_branches),
            # vLLM adds a suffix to a request's name.
            "side_branch_requests": {name.split("-")[0] for name in on_side_branches},
        }
        self.steps, self.cuts, self.sizes, self.graph_replays = [], [], set(), 0
        self.hopper_launches, self.mixed_replays, self.shares, self.replayed_shares = 0, 0, [], []
        self.plain_replays = 0
        return counts
