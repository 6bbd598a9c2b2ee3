"""Rehearses variations of one command, so that `graft check` offers only remedies that work.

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

_USEFUL_CONTEXT = 4096  # tokens. Rather than offer fewer, offer more GPUs if they help.

Flags = tuple[str, ...]


class Trials:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.done: dict[tuple[Settings, Flags, Settings | None], Rehearsal] = {}

    def attempt(
        self, settings: Settings, flags: Flags = (), for_layers: Settings | None = None
    ) -> Rehearsal:
        """`flags` go after the user's, and so win over them. `rehearse` explains `for_layers`."""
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
        """Why the server does not start.

        The server checks the flags before it has the layers. If it cannot start with no feature at
        all, or if the layers rule one out, that is the reason here: mending the flags leads to it.
        """
        trial, switches = self.attempt(settings), experiments.turned_on(settings)
        if not trial.refusal:
            return None
        if bare := self.attempt(Settings()).refusal:
            return bare
        if trial.config or any(_is_final(trial.refusal, each.switch) for each in switches):
            return trial.refusal
        for name in (each.switch for each in switches if each.title):
            alone = Settings(**{name: getattr(settings, name)})
            deeper = self.attempt(Settings(), for_layers=alone).refusal
            if deeper and _is_final(deeper, name):
                return deeper
        return trial.refusal

    def flags_that_fit(self, settings: Settings) -> str | None:
        """For a command that lacks only memory: flags with which it starts, if any are found."""
        layouts = list(self._layouts(self.attempt(settings)))
        for shortest, flags in itertools.product((_USEFUL_CONTEXT, 1), layouts):
            trial = self.attempt(settings, flags)
            if not trial.fits and trial.kv_cache and trial.kv_cache.longest >= shortest:
                flags += ("--max-model-len", "auto")  # a number would rest on our estimate
            if self.attempt(settings, flags).fits:
                return " ".join(flags)
        return None

    @staticmethod
    def _layouts(trial: Rehearsal) -> Iterator[Flags]:
        """The GPUs as given, and then the two smallest larger numbers that might do."""
        yield ()
        if not (trial.weights and trial.weights.gpus_needed):
            return
        own = trial.config.parallel_config.tensor_parallel_size
        least = max(own * trial.weights.gpus_needed // trial.weights.gpus, 1 << own.bit_length())
        for size in (least, 2 * least):
            yield (flags := ("--tensor-parallel-size", str(size)))
            if trial.config.model_config.is_moe:  # whose experts may be too narrow to split
                yield (*flags, "--enable-expert-parallel")


def _is_final(refusal: str, switch: str) -> bool:
    """Whether its first remedy is to do without the feature."""
    return f". Leave out {flag(switch)}" in refusal
