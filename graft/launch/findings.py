"""What `graft check` finds, by rehearsing the boot with each feature.

Uses vllm.config.VllmConfig
"""

from dataclasses import replace
from typing import Any

from graft import experiments, paths
from graft.errors import GraftError
from graft.launch.drafter import has_mtp_head
from graft.launch.gpus import Gpu
from graft.launch.options import Options
from graft.launch.rehearsal import Rehearsal, rehearse
from graft.launch.serve import Command, build_command
from graft.launch.vllm_flags import VllmFlags
from graft.manifests import manifests
from graft.settings import Settings

VERSION = 1
_RESERVE_GIB = 2  # for activations, CUDA graphs and the smallest useful KV cache


class Findings:
    def __init__(self, options: Options, gpu: Gpu) -> None:
        self.options, self.gpu = options, gpu
        self.rehearsals: dict[Settings, Rehearsal] = {}

    def gather(self) -> dict[str, Any]:
        """docs/checking.md has the fields."""
        model, given = self.options.model, self.options.settings
        flags = VllmFlags.read(self.options.vllm_flags)
        paths.check_settings(given)
        boot = self._try(given)
        plain = Settings(drafter=given.drafter, depth=given.depth)
        if self._try(plain).refusal:  # so that a wrong drafter does not hide what the model can do
            plain = Settings()
        has_head = self._try(plain).config is not None and self._has_head(flags)
        if has_head and not (plain.drafter or flags.speculation()):
            with_head = Settings(drafter=model)
            plain = plain if self._try(with_head).refusal else with_head

        best, features = plain, {}
        for experiment in sorted(experiments.available(), key=lambda each: _rank(each.switch)):
            if experiment.title:
                own = {k: v for k, v in given.given().items() if _switch_of(k) == experiment.switch}
                default = Settings.parse(experiment.switch, experiment.default, "")
                wanted = replace(best, **own or {experiment.switch: default})
                trial = self._try(wanted)
                reason = trial.refusal or experiment.why_idle(trial.config)
                best = best if reason else wanted
                features[experiment.switch] = {
                    "title": experiment.title,
                    "asked": bool(own),
                    "works": not reason,
                    "reason": reason,
                }
        shown = self._try(best) if boot.refusal else boot
        return {
            "version": VERSION,
            "model": model,
            "architecture": shown.config and shown.config.model_config.architecture,
            "gpu": self.gpu._asdict(),
            "starts": not boot.refusal,
            "refusal": boot.refusal,
            "drafter": self._drafter(self._try(plain), is_given=plain.drafter == given.drafter),
            "mtp_head": has_head,
            "features": features,
            "backends": boot.backends,
            "weights": self._weights(shown),
            "unchecked": shown.doubt,
            "env": {} if self._try(best).refusal else self._env(best),
        }

    def _try(self, settings: Settings) -> Rehearsal:
        if settings not in self.rehearsals:
            # With a control file, the boot makes its folder.
            inert, options = replace(settings, control=None), self.options
            try:
                command = build_command(options.model, inert, options.vllm_flags, emulate=False)
            except GraftError as error:
                self.rehearsals[settings] = Rehearsal(str(error))
            else:
                self.rehearsals[settings] = rehearse(command)
        return self.rehearsals[settings]

    def _has_head(self, flags: VllmFlags) -> bool:
        try:
            return has_mtp_head(self.options.model, **flags.access(is_target=True))
        except GraftError:  # a model in a format with no config.json
            return False

    def _drafter(self, plain: Rehearsal, is_given: bool) -> dict[str, Any] | None:
        if not (spec := plain.config and plain.config.speculative_config):
            return None
        kind = {"method": spec.method, "depth": spec.num_speculative_tokens}
        return {"model": spec.model, **kind, "asked": is_given}

    def _weights(self, trial: Rehearsal) -> dict[str, Any] | None:
        if trial.weight_bytes is None:
            return None
        config, total = trial.config, trial.weight_bytes / 2**30
        parallel = config.parallel_config
        gpus = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        if config.model_config.is_moe:  # whose experts are spread over those ranks too
            gpus *= parallel.data_parallel_size
        usable = self.gpu.gib * config.cache_config.resolved_gpu_memory_utilization
        room = usable - _RESERVE_GIB + config.offload_config.uva.cpu_offload_gb
        needed = next((n for n in (2**i for i in range(11)) if total / n <= room), None)
        return {
            "gib": round(total, 2),
            "gpus": gpus,
            "usable_gib_a_gpu": round(usable, 1),
            "fits": total / gpus <= room,
            "gpus_needed": needed,
        }

    def _env(self, settings: Settings) -> dict[str, str]:
        # compose.yaml names the control file.
        given, flags = replace(settings, control=None).given(), self.options.vllm_flags
        overlays = [each.overlay for each in manifests().values() if given.keys() & each.settings]
        if given.get("tree") == "branches":
            overlays += [each.overlay for each in manifests().values() if each.needs == ["tree"]]
        lines = {
            "COMPOSE_FILE": ":".join(dict.fromkeys(["compose.yaml", *overlays])),
            "MODEL": self.options.model,
            "DRAFTER": "",
        }
        lines |= {name.upper(): str(int(v) if v is True else v) for name, v in given.items()}
        if self._try(replace(settings, stable_topk=True)).refusal:
            lines["STABLE_TOPK"] = "0"  # which the image would turn on
        return lines | {"VLLM_ARGS": str(Command({}, flags)).removeprefix("vllm").strip()}


def _switch_of(name: str) -> str:
    return Settings.__dataclass_fields__[name].metadata["needs"] or name


def _rank(name: str) -> int:
    return list(Settings.__dataclass_fields__).index(name)
