"""Gather the findings of `graft check`, by rehearsing the boot with each feature.

Uses vllm.config.VllmConfig
"""

from dataclasses import replace
from typing import Any

from graft import experiments, paths
from graft.errors import GraftError
from graft.launch.drafter import has_mtp_head
from graft.launch.gpus import Gpu
from graft.launch.options import Options
from graft.launch.rehearsal import Rehearsal
from graft.launch.serve import Command
from graft.launch.variants import Variants
from graft.launch.vllm_flags import VllmFlags
from graft.manifests import manifests
from graft.settings import SETTINGS, Settings

VERSION = 1


class Findings:
    def __init__(self, options: Options, gpu: Gpu) -> None:
        self.options, self.gpu = options, gpu
        self.variants = Variants(options)

    def gather(self) -> dict[str, Any]:
        """Return the object that --json prints. docs/reference/check.md has the fields."""
        model, given, attempt = self.options.model, self.options.settings, self.variants.attempt
        flags = VllmFlags.read(self.options.vllm_flags)
        paths.check_settings(given)
        boot = attempt(given)
        plain = Settings(drafter=given.drafter, depth=given.depth)
        if not attempt(plain).passes:  # A wrong drafter must not hide what the model can do.
            plain = Settings()
        has_head = attempt(plain).config is not None and self._has_head(flags)
        if has_head and not (plain.drafter or flags.speculation()):
            with_head = Settings(drafter=model)
            plain = with_head if attempt(with_head).passes else plain

        best, features = self._add_features(plain)
        shown = attempt(best) if boot.refusal else boot
        verdict, refusal = self._judge(given)
        return {
            "version": VERSION,
            "model": model,
            "architecture": shown.config and shown.config.model_config.architecture,
            "gpu": self.gpu._asdict(),
            "verdict": verdict,
            "starts": not refusal,
            "refusal": refusal,
            "drafter": self._drafter(attempt(plain), is_given=plain.drafter == given.drafter),
            "mtp_head": has_head,
            "features": features,
            "backends": boot.backends,
            "weights": shown.weights and shown.weights._asdict(),
            "kv_cache": shown.kv_cache and shown.kv_cache._asdict(),
            "unchecked": shown.build_error,
            "env": self._env(best) if attempt(best).passes else {},
            "env_notes": self._env_notes(best, boot if boot.passes else attempt(plain)),
        }

    def _add_features(self, best: Settings) -> tuple[Settings, dict[str, Any]]:
        """Add the features one at a time, and keep those that work."""
        given, features = self.options.settings.given(), {}
        titled = {each.switch: each for each in experiments.available() if each.title}
        for switch in SETTINGS:
            if experiment := titled.get(switch):
                own = {k: v for k, v in given.items() if (SETTINGS[k].needs or k) == switch}
                default = Settings.parse(switch, experiment.default, "")
                wanted = replace(best, **own or {switch: default})
                note = None
                if switch == "tree" and own.get("tree") in (None, "auto"):
                    wanted = wanted.with_values(tree="auto")
                    note = self._note_on_auto(wanted)
                boot = self.variants.attempt(wanted)
                ruled_out = self.variants.refusal(wanted)
                ruled_out = ruled_out or (boot.config and experiment.why_idle(boot.config))
                reason = ruled_out or (boot.build_error and "The layers could not be built.")
                best = best if reason else wanted
                features[switch] = {
                    "title": experiment.title,
                    "asked": bool(own),
                    "works": not reason,
                    "known": bool(ruled_out or boot.passes),
                    "reason": reason,
                    "note": None if reason else note,
                }
        return best, features

    def _note_on_auto(self, auto: Settings) -> str | None:
        """Say so if `--tree auto` gives one path, and why."""
        config, whole = self.variants.attempt(auto).config, auto.with_values(tree="best-first")
        if not config or config.additional_config["graft"]["tree"] != "path":
            return None
        if refusal := self.variants.refusal(whole):
            return f"One path. {refusal.partition('. ')[0]}."
        works_too = self.variants.attempt(whole).passes
        return "One path, but --tree best-first works too." if works_too else "One path."

    def _judge(self, settings: Settings) -> tuple[str, str | None]:
        """Return the verdict, and its reason unless the verdict is `starts`."""
        boot = self.variants.attempt(settings)
        if boot.refusal:
            return "refused", self.variants.refusal(settings)
        if boot.build_error:
            return "unknown", f"The layers could not be built. {boot.build_error}"
        if boot.fits:
            return "starts", None
        what = "KV cache does" if boot.weights and boot.weights.fits else "weights do"
        flags = self.variants.flags_that_fit(settings)
        remedy = f"Use {flags}." if flags else "Each GPU needs more memory."
        return "too_large", f"The {what} not fit. {remedy}"

    def _env_notes(self, best: Settings, before: Rehearsal) -> list[str]:
        """Say what the lines for .env change besides the features."""
        after, notes = self.variants.attempt(best), []
        if not after.passes:
            return []
        for kind, title in (("attention", "attention"), ("moe", "MoE")):
            old, new = before.backends.get(kind), after.backends[kind]
            if old not in (None, new):
                change = f"from {', '.join(old)} to {', '.join(new)}"
                notes.append(f"These lines change the {title} backend {change}.")
        if shortage := self._judge(best)[1]:
            notes.append(f"These lines do not start as they are. {shortage}")
        elif after.kv_cache and after.kv_cache.shortens:
            notes.append(f"With these lines the context is about {after.kv_cache.longest} tokens.")
        return notes

    def _has_head(self, flags: VllmFlags) -> bool:
        try:
            return has_mtp_head(self.options.model, **flags.access(is_target=True))
        except GraftError:  # The model's format has no config.json.
            return False

    def _drafter(self, plain: Rehearsal, is_given: bool) -> dict[str, Any] | None:
        if not (spec := plain.config and plain.config.speculative_config):
            return None
        kind = {"method": spec.method, "depth": spec.num_speculative_tokens}
        return {"model": spec.model, **kind, "asked": is_given}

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
        if self.variants.attempt(replace(settings, stable_topk=True)).refusal:
            lines["STABLE_TOPK"] = "0"  # The image would turn it on.
        return lines | {"VLLM_ARGS": str(Command({}, flags)).removeprefix("vllm").strip()}
