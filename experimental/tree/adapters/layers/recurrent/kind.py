"""A batch's trees go to the recurrent tree kernels, and its other requests to vLLM's.

Uses vllm.v1.worker.gpu.model_states.mamba_hybrid.MambaHybridModelState.recoverssm
Mirrors vllm.v1.worker.mamba_utils.preprocess_mamba_align_fused_kernel
Mirrors vllm.v1.worker.gpu.model_states.mamba_hybrid.MambaHybridModelState.postprocess_state
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.recoverssm import RecoverSSMState
from vllm.v1.worker.utils import AttentionGroup

from graft.engine.state import LayerState
from graft.errors import GraftError

from ....batch import Layout, TreeBatch
from ....layers import LayerKind
from ....layers.recurrent.commit import Stack, commit
from ....layers.recurrent.convolve import list_taps
from ....layers.recurrent.forward import Pass
from ....layers.recurrent.scan import kernel_shapes
from ....layers.recurrent.sequences import Sequences
from ....trees import Trees
from .. import OR_ONE_PATH
from ..metadata import TreeMetadata, context_of_rest
from ..per_pass import PerPass
from .config import check_chunks
from .kda import KDA_MIXERS
from .metadata import RecurrentMetadataBuilder
from .mixers import MIXERS, Mixer, ShortConvolution


class AlreadyCommitted(RecoverSSMState):
    """vLLM is told to read a request's first state, and not that of an accepted draft."""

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
    def __init__(self, trees: Trees, layout: Callable[[], Layout]) -> None:
        super().__init__(trees, layout)
        self.per_pass = PerPass()
        self.cold_layers: set[MambaBase] = set()  # that may have kernels yet to compile

    @staticmethod
    def handles(layer: Any) -> bool:
        return type(layer) in MIXERS or type(layer).__name__ in KDA_MIXERS

    @staticmethod
    def prepare(layer: MambaBase, config: VllmConfig) -> None:
        mixer = MIXERS.get(type(layer)) or KDA_MIXERS[type(layer).__name__]
        # Its projections run once for the trees and once for the rest, and LoRA counts rows from 0.
        if mixer is ShortConvolution and config.lora_config:
            raise GraftError(
                "Trees do not work with LoRA on a model with short convolutions. Serve without "
                f"--enable-lora, {OR_ONE_PATH}"
            )
        LayerState.of(layer).reserved = mixer(layer, config)

    def metadata_builder(self, group: AttentionGroup) -> RecurrentMetadataBuilder:
        self.block_size: int = group.kv_cache_spec.block_size
        return RecurrentMetadataBuilder(group, self.layout, self.trees)

    def attach(self, runner: GPUModelRunner) -> None:
        self.block_tables = runner.block_tables.input_block_tables
        check_chunks(runner.vllm_config, self.block_size)

    def join(self, layers: list[tuple[MambaBase, int]]) -> None:
        members = []
        for layer, group in layers:
            state = LayerState.of(layer)
            mixer: Mixer = state.reserved
            mixer.bind()
            state.recur = self.forward
            if mixer.spare.is_cuda:
                self.cold_layers.add(layer)
            members.append((mixer.convolution, mixer.recurrence, self.block_tables[group]))
        self.stacks = Stack.all_of(members)

    def forward(self, layer: Any, *inputs: Tensor) -> bool:
        """The inputs have a row for each token, and the last is the output."""
        context = get_forward_context()
        by_layer = context.attn_metadata
        metadata = by_layer.get(layer.prefix) if isinstance(by_layer, dict) else None
        if not isinstance(metadata, TreeMetadata):
            return False
        (rows, tokens, rest), mixer = metadata, LayerState.of(layer).reserved
        batch = self.per_pass.get(metadata, lambda: self._begin_pass(metadata, mixer))
        own = [each[:tokens] for each in inputs]
        if mixer.recurrence and layer in self.cold_layers:
            # Warm-up may bring only whole trees, and a tree that is cut takes another kernel.
            for mean, most in kernel_shapes(self.trees):
                total = mean * len(rows.seq_lens)
                sized = rows._replace(num_tokens=total, max_query_len=most, is_on_device=False)
                mixer.run(batch._replace(rows=sized, sequences=None), *own)
            self.cold_layers.remove(layer)
        mixer.run(batch, *own)
        if rest is not None and not batch.sequences:
            others = self.per_pass.get(by_layer, lambda: context_of_rest(context))
            with override_forward_context(others):
                mixer.run_stock(*(each[tokens:] for each in inputs))
        return True

    def _begin_pass(self, metadata: TreeMetadata, mixer: Mixer) -> Pass:
        rows, _, rest = metadata
        taps = list_taps(rows, self.trees, mixer.convolution.weight.shape[1])
        return Pass(self.trees, rows, taps, rest if isinstance(rest, Sequences) else None)

    def commit(self, batch: TreeBatch, num_sampled: Tensor) -> None:
        rows = (batch.query_start_loc, batch.seq_lens[: batch.layout.num_trees], num_sampled)
        for stack in self.stacks:
            commit(stack, *rows, self.block_size, self.trees)


KIND = TreeRecurrence
