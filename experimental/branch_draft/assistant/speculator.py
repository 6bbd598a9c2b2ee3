"""Gemma-4's speculator drafts in one launch where that is faster than vLLM's loop.

Uses vllm.model_executor.models.gemma4_mtp.Gemma4MTP
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch

from graft.errors import GraftError
from graft.experiments import StepHooks
from graft.settings import Settings

from ..speculator import Gemma4BranchSpeculator
from .kernel import SingleLaunch
from .race import PATHS, Load, Race, logger
from .state import Batch
from .weights import model_of, why_not


class PathCounts(StepHooks):
    def __init__(self, steps: dict[str, int]) -> None:
        self.steps = steps

    def report(self) -> dict[str, Any]:
        return {f"drafter_{path}_steps": count for path, count in self.steps.items()}


class AssistantSpeculator(Gemma4BranchSpeculator):
    launch: SingleLaunch | None = None
    race: Race | None = None

    def attach(self, settings: Settings) -> StepHooks:
        super().attach(settings)
        self.launch, self.race, self.steps = None, None, dict.fromkeys(PATHS, 0)
        self._prepare_launch(settings)
        return PathCounts(self.steps)

    def _prepare_launch(self, settings: Settings) -> None:
        if reason := self._why_not_launch(settings):
            if settings.draft_path == "kernel":
                raise GraftError(f"--draft-path kernel cannot run this assistant: {reason}.")
            logger.info("graft: the assistant drafts with the loop: %s.", reason)
            return
        is_best_first = self.shape.builder == "best-first"
        outputs = (self.choices, self.follows, self.lists)
        self.launch = SingleLaunch(model_of(self.model), *outputs, is_best_first)
        self.race = None if settings.draft_path == "kernel" else Race()
        logger.info(
            "graft: the assistant drafts with the kernel in batches of up to %d%s.",
            self.launch.most_requests,
            ", where it measures faster than the loop" if self.race else "",
        )
        if self.device.type == "cuda":
            self._compile()

    def _why_not_launch(self, settings: Settings) -> str | None:
        if settings.draft_path == "loop":
            return "--draft-path says so"
        if settings.draft_path != "kernel" and self.device.type != "cuda":
            return "there is no GPU to time the kernel on"
        if self.vllm_config.parallel_config.tensor_parallel_size > 1 or self.dp_size > 1:
            return "it is spread over several GPUs"
        if settings.trunc is not None:
            return "--trunc reads its logits"
        if not SingleLaunch.room(self.device, self.shape.width, self.max_num_reqs):
            return f"{self.shape.width} branches do not fit on this GPU at once"
        return why_not(self.model, self.choices.tokens.shape[2])

    def _compile(self) -> None:
        """A run on one token compiles the kernel, so that no request waits for that."""
        starts = torch.arange(2, dtype=torch.int32, device=self.device)
        zero = self.last_token_indices.new_zeros(1)
        self._launch(self.hidden_states, starts, starts[1:].clone(), starts[:1], zero, zero)

    def propose(  # type: ignore[override]  # it names vLLM's arguments
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, Tensor],
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        **kwargs: Any,
    ) -> Tensor:
        batch, states = input_batch, (last_hidden_states, aux_hidden_states)
        outcome = (num_sampled, num_rejected, last_sampled, next_prefill_tokens)
        args = (batch, attn_metadata, slot_mappings, *states, *outcome, temperature, seeds)
        if kwargs.get("dummy_run"):
            return super().propose(*args, **kwargs)
        if kwargs.get("num_speculative_tokens") != 0:  # it has no KV to keep up to date
            with self._path_for(batch) as path:
                self.steps[path] += 1
                if path == "loop":
                    return super().propose(*args, **kwargs)
                rows = (last_hidden_states, batch.query_start_loc, batch.seq_lens, num_rejected)
                self._launch(*rows, batch.idx_mapping, last_sampled, seeds=seeds)
        return self.draft_tokens[: batch.num_reqs]

    def _path_for(self, batch: InputBatch) -> AbstractContextManager[str]:
        if self.launch is None or batch.num_reqs > self.launch.most_requests:
            return nullcontext("loop")
        if self.race is None:
            return nullcontext("kernel")
        context = int(batch.seq_lens_cpu_upper_bound[: batch.num_reqs].max())
        return self.race.run(Load.of(batch.num_reqs, context), not batch.has_prefill)

    def _launch(self, *inputs: Tensor, seeds: Tensor | None = None) -> None:
        assert self.launch
        by_name: dict[str, Tensor] = {}
        for group in (group for groups in self.attn_groups for group in groups):
            table = self.block_tables.input_block_tables[group.kv_cache_group_id]
            by_name |= dict.fromkeys(group.layer_names, group.map_to_kernel_block_table(table))
        tables = tuple(by_name[each.self_attn.attn.layer_name] for each in self.model.model.layers)
        batch = Batch._make((*inputs, tables, tuple(table.stride(0) for table in tables)))
        noise = self.noise if seeds is None else self.noise._replace(seeds=seeds)
        self.launch(batch, noise, is_noised=self.shape.is_tuned)
