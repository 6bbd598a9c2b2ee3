"""A rehearsal is a dry run of the boot. It skips the steps that need the weights or a kernel.

Uses vllm.config.VllmConfig
"""

import functools
import os
import re
import traceback
from dataclasses import dataclass, field
from typing import Any

from graft.errors import GraftError
from graft.launch import stand_in
from graft.launch.memory import KvCache, Weights, size_kv_cache, weigh
from graft.launch.serve import Command
from graft.launch.stages import build_stages
from graft.settings import Settings


@dataclass
class Rehearsal:
    refusal: str | None = None  # what would stop the boot
    config: Any = None  # the VllmConfig, if the boot got that far
    backends: dict[str, list[str]] = field(default_factory=dict)
    weights: Weights | None = None
    kv_cache: KvCache | None = None
    build_error: str | None = None  # why the layers could not be built here

    @property
    def passes(self) -> bool:
        """The boot is known to meet no refusal. It may still run out of memory."""
        return not (self.refusal or self.build_error)

    @property
    def fits(self) -> bool:
        return bool(self.weights and self.weights.fits and self.kv_cache and self.kv_cache.fits)


def rehearse(command: Command, for_layers: Settings | None = None) -> Rehearsal:
    """Dry-run the command. Call `stand_in.install` first.

    The experiments of `for_layers` are turned on after `configure`, and so judge only the layers.
    """
    result, before = Rehearsal(), dict(os.environ)
    _set_variables(command.variables())
    try:
        with stand_in.with_every_operator():
            result.config = config = _configure(command.arguments)
        if for_layers:
            config.additional_config = {**config.additional_config, "graft": for_layers.given()}
        _build(result)
    except Exception as error:
        if "failed to be inspected" in str(error):  # its module may need a driver to be imported
            result.build_error = _reason(error)
        elif _is_refusal(error, is_building=result.config is not None):
            result.refusal = _reason(error)
        elif result.config is None:
            raise GraftError(f"vLLM cannot read this model: {_reason(error)}") from error
        else:
            said = _reason(error) or traceback.extract_tb(error.__traceback__)[-1].line
            result.build_error = f"{type(error).__name__} in {_origin(error)}: {said}"
    finally:
        _set_variables(before)
    return result


def _set_variables(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


@functools.cache
def _parser() -> Any:
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    serve = make_arg_parser(parser.add_subparsers().add_parser("serve"))
    parser.error = serve.error = _refuse_flags
    return parser


def _refuse_flags(message: str) -> None:
    raise GraftError(f"vllm serve: {message}")


def _configure(arguments: list[str]) -> Any:
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import validate_parsed_serve_args
    from vllm.usage.usage_lib import UsageContext

    args = _parser().parse_args(arguments)
    args.model = args.model_tag
    try:
        validate_parsed_serve_args(args)
    except TypeError as error:  # vLLM raises this for a flag that needs another.
        _refuse_flags(str(error).removeprefix("Error: "))
    return AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)


def _build(result: Rehearsal) -> None:
    config = result.config
    if not config.model_config.is_moe:  # The engine also makes dense replicas independent.
        config.parallel_config.reconfigure_for_independent_dp_rank()
    stages = build_stages(config)
    for kind in stages[0].backends:
        result.backends[kind] = sorted({name for each in stages for name in each.backends[kind]})
    result.weights = weigh(config, stages)
    result.kv_cache = size_kv_cache(config, stages)


def _is_refusal(error: Exception, is_building: bool) -> bool:
    """Tell a deliberate refusal from another library's error for want of a GPU or a file."""
    if not isinstance(error, ValueError | NotImplementedError):
        return False
    is_deliberate = _origin(error).startswith(("vllm.", "pydantic."))
    return not is_building or is_deliberate or isinstance(error, GraftError)


def _origin(error: Exception) -> str:
    """Name the module that raised the error."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__"))


def _reason(error: Exception) -> str:
    """Return the error's message, without pydantic's wrapping."""
    details = error.errors() if hasattr(error, "errors") else [{"msg": str(error)}]
    return " ".join(re.sub(r"^Value error, ", "", details[0]["msg"]).split())
