"""Stands in for CUDA graphs on the emulator.

A replay runs the captured call again, with the tensors and the numbers that it had at its capture.
So whatever a graph would fix is fixed here too.
"""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction
from vllm.config import CUDAGraphMode


class Recorded(TorchDispatchMode):
    """Stands in for a stage's graph. The first call runs the stage, and later ones its launches."""

    def __init__(self, stage):
        super().__init__()
        self.stage, self.launches, self.replays = stage, [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        run = functools.partial(operator, *arguments, **options or {})
        result = run()
        assert isinstance(result, torch.Tensor), f"{operator} would wait for the GPU"
        if operator._schema.is_mutable:
            self.launches.append(run)
        elif not operator.is_view and "empty" not in str(operator):
            self.launches.append(lambda: result.copy_(run()))
        return result

    def __call__(self):
        if self.stage is None:
            self.replays += 1
            for launch in self.launches:
                launch()
            return self.result
        run = InterpretedFunction.run

        def launch(*arguments, **options):
            self.launches.append(functools.partial(run, *arguments, **options))
            with _disable_current_modes():
                return self.launches[-1]()

        with mock.patch.object(InterpretedFunction, "run", launch), self:
            self.result, self.stage = self.stage(), None
        return self.result


@contextlib.contextmanager
def default_mode(mode):
    """Engines that start in here come to that mode as on a GPU, and capture only their stages."""
    from graft.emulator.platform import EmulatedPlatform

    defaults = EmulatedPlatform.apply_config_platform_defaults

    def with_graphs(config):
        defaults(config)
        config.compilation_config.cudagraph_mode = mode

    platform = mock.patch.multiple(
        EmulatedPlatform,
        apply_config_platform_defaults=staticmethod(with_graphs),
        support_static_graph_mode=staticmethod(lambda: True),
        get_global_graph_pool=staticmethod(lambda: None),
    )
    recorder = "graft.experimental.tree.stage_graphs.Recorder"
    with (
        platform,
        mock.patch(recorder, lambda device: SimpleNamespace(capture=Recorded)),
        mock.patch.object(CUDAGraphMode, "requires_piecewise_compilation", lambda mode: False),
    ):
        yield


@contextlib.contextmanager
def replayed_graphs(mode=CUDAGraphMode.FULL_DECODE_ONLY):
    """Engines that start in here have that mode by default. Yields their replays."""
    from graft.emulator.worker import EmulatedWorker
    from graft.experimental.tree.adapters import boot_timing

    warm_up, replays = EmulatedWorker.compile_or_warm_up_model, []
    time_graphs = boot_timing.time_graphs

    def time_unrecorded(core):
        before = len(replays)
        time_graphs(core)
        del replays[before:]

    def capture_all(worker):
        with mock.patch.multiple(
            torch.accelerator, empty_cache=mock.DEFAULT, get_memory_info=lambda: (0, 0)
        ):
            worker.model_runner.capture_model(profile_only=True)
        return warm_up(worker)

    def capture(manager, prepare, *unused, **also_unused):
        for graph in manager._capture_descs.get(CUDAGraphMode.FULL, []):
            manager.graphs[graph] = SimpleNamespace(replay=replayer(manager, graph, prepare(graph)))
        manager._graphs_captured = True

    def replayer(manager, graph, call):
        def replay():
            replays.append((type(manager).__name__, graph))
            call(CUDAGraphMode.FULL)

        return replay

    with (
        default_mode(mode),
        mock.patch.multiple(boot_timing, time_graphs=time_unrecorded, _REPLAYS=1),
        mock.patch.object(EmulatedWorker, "compile_or_warm_up_model", capture_all),
        mock.patch("graft.experimental.tree.adapters.drafters.backlog.Backlog.capture"),
        mock.patch("vllm.v1.worker.gpu.cudagraph_utils.CudaGraphManager.capture", capture),
    ):
        yield replays
