"""Rehearse variants of one command, so that `graft check` offers only remedies that work.

Uses vllm.config.VllmConfig
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from graft import experiments
from graft.errors import GraftError
from graft.launch.options import Options
from graft.launch.rehearsal import Rehearsal, rehearse
from graft.launch.serve import build_command
from graft.settings import Settings, flag

_USEFUL_CONTEXT = 4096  # If fewer tokens than this fit, offer more GPUs first.

Flags = tuple[str, ...]


class Variants:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.done: dict[tuple[Settings, Flags, Settings | None], Rehearsal] = {}

    def attempt(
        self, settings: Settings, flags: Flags = (), for_layers: Settings | None = None
    ) -> Rehearsal:
        """Rehearse a variant once. `flags` override the user's; see `rehearse` for the rest."""
        inert = replace(settings, control=None)  # with a control file, the boot makes its folder
        if (key := (inert, flags, for_layers)) not in self.done:
            words = [*self.options.vllm_flags, *flags]
            try:
                command = build_command(self.options.model, inert, words, emulate=False)
            except GraftError as error:
                self.done[key] = Rehearsal(str(error))
            else:
                self.done[key] = rehearse(command, for_layers)
        return self.done[key]

    def refusal(self, settings: Settings) -> str | None:
        """Say why the server does not start.

        The server checks its flags before it builds the layers, so its first refusal can hide one
        that no flag mends. That one is returned instead: the refusal of the model with no feature,
        or of a feature that the layers rule out.
        """
        boot, switches = self.attempt(settings), experiments.turned_on(settings)
        if not boot.refusal:
            return None
        if bare := self.attempt(Settings()).refusal:
            return bare
        if boot.config or any(_is_final(boot.refusal, each.switch) for each in switches):
            return boot.refusal
        for name in (each.switch for each in switches if each.title):
            alone = Settings(**{name: getattr(settings, name)})
            deeper = self.attempt(Settings(), for_layers=alone).refusal
            if deeper and _is_final(deeper, name):
                return deeper
        return boot.refusal

    def flags_that_fit(self, settings: Settings) -> str | None:
        """Find flags with which a command that lacks only memory does start."""
        layouts = list(self._layouts(self.attempt(settings)))
        for shortest, flags in itertools.product((_USEFUL_CONTEXT, 1), layouts):
            boot = self.attempt(settings, flags)
            if not boot.fits and boot.kv_cache and boot.kv_cache.longest >= shortest:
                flags += ("--max-model-len", "auto")  # a number would rest on our estimate
            if self.attempt(settings, flags).fits:
                return " ".join(flags)
        return None

    @staticmethod
    def _layouts(boot: Rehearsal) -> Iterator[Flags]:
        """Yield the GPUs as given, and then the two smallest larger numbers that might do."""
        yield ()
        if not (boot.weights and boot.weights.gpus_needed):
            return
        own = boot.config.parallel_config.tensor_parallel_size
        least = max(own * boot.weights.gpus_needed // boot.weights.gpus, 1 << own.bit_length())
        for size in (least, 2 * least):
            yield (flags := ("--tensor-parallel-size", str(size)))
            if boot.config.model_config.is_moe:  # The experts may be too narrow to split.
                yield (*flags, "--enable-expert-parallel")


def _is_final(refusal: str, switch: str) -> bool:
    """Return whether the refusal's first remedy is to do without the feature."""
    return f". Leave out {flag(switch)}" in refusal
