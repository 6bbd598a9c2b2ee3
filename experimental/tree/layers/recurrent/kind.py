"""Sends a batch's trees to the recurrent tree kernels, and its other requests to vLLM's.

Uses vllm.v1.worker.gpu.model_states.mamba_hybrid.MambaHybridModelState.recoverssm
Mirrors vllm.v1.worker.mamba_utils.preprocess_mamba_align_fused_kernel
Mirrors vllm.v1.worker.gpu.model_states.mamba_hybrid.MambaHybridModelState.postprocess_state
"""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.recoverssm import RecoverSSMState

from graft.engine.state import LayerState
from graft.errors import GraftError

from ...trees import Trees
from .. import Accepted, LayerKind
from ..metadata import TreeMetadata, groups_of
from .commit import Stack, commit
from .config import check_warm_up
from .metadata import RecurrentMetadataBuilder
from .mixers import MIXERS, Mixer, ShortConvolution
from .scan import kernel_shapes


class _AlreadyCommitted(RecoverSSMState):
    """Tells vLLM that each request's state is its first, and not that of an accepted draft."""

    def record_step(
        self, attn_metadata: dict[str, Any], attn_groups: list[Any], *, for_capture: bool
    ) -> None: ...

    def commit_step(
        self,
        num_sampled: Tensor | int,
        idx_mapping: Tensor,
        *,
        state_indices: Tensor | None,
        num_accepted_tokens: Tensor,
    ) -> None:
        num_accepted_tokens.fill_(1)


class TreeRecurrence(LayerKind):
    def __init__(self, trees: Trees) -> None:
        super().__init__(trees)
        self.warm_layers: set[MambaBase] = set()

    @staticmethod
    def handles(layer: Any) -> bool:
        return type(layer) in MIXERS

    @staticmethod
    def check(layer: Any) -> None: ...

    @staticmethod
    def prepare(layer: MambaBase, config: VllmConfig) -> None:
        mixer = MIXERS[type(layer)]
        # Its projections run once for the trees and once for the rest, and LoRA counts rows from 0.
        if mixer is ShortConvolution and config.lora_config:
            raise GraftError(
                "Trees do not work with LoRA on a model with short convolutions. Serve without "
                "--enable-lora, or leave out --tree to get a chain."
            )
        LayerState.of(layer).reserved = mixer(layer, config)

    def attach(self, runner: GPUModelRunner) -> None:
        self.block_tables = runner.block_tables.input_block_tables
        self.lengths = runner.input_buffers.seq_lens
        runner.model_state.recoverssm = _AlreadyCommitted()
        for group in groups_of(self, runner):
            self.block_size = group.kv_cache_spec.block_size
            group.metadata_builders = [RecurrentMetadataBuilder(group, self)]
        if runner.device.type == "cuda":
            check_warm_up(runner.vllm_config, self.block_size)

    def join(self, layers: list[tuple[MambaBase, int]]) -> None:
        members = []
        for layer, group in layers:
            state = LayerState.of(layer)
            mixer: Mixer = state.reserved
            mixer.bind()
            state.recur = self.forward
            members.append((mixer.convolution, mixer.recurrence, self.block_tables[group]))
        self.stacks = Stack.all_of(members)

    def forward(self, layer: Any, *inputs: Tensor) -> bool:
        """The inputs have a row for each token, and the last is the output."""
        by_layer = get_forward_context().attn_metadata
        metadata = by_layer.get(layer.prefix) if isinstance(by_layer, dict) else None
        if not isinstance(metadata, TreeMetadata):
            return False
        (rows, tokens, rest), mixer = metadata, LayerState.of(layer).reserved
        own = [each[:tokens] for each in inputs]
        if own[0].is_cuda and mixer.recurrence and layer not in self.warm_layers:
            # Warm-up may bring only whole trees, and a tree that is cut takes another kernel.
            for mean, most in kernel_shapes(self.trees):
                mixer.run_trees(rows._replace(most=most, mean=mean), self.trees, *own)
            self.warm_layers.add(layer)
        mixer.run_trees(rows, self.trees, *own)
        if rest is not None:
            by_layer[layer.prefix] = rest
            mixer.run_stock(*(each[tokens:] for each in inputs))
            by_layer[layer.prefix] = metadata
        return True

    def commit(self, accepted: Accepted, kv_slots: Tensor) -> None:
        batch = (accepted.row_starts, self.lengths[: len(accepted.slots)], accepted.lengths)
        for stack in self.stacks:
            commit(stack, *batch, self.block_size, self.trees)


KIND = TreeRecurrence
