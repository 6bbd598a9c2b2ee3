"""Takes a boot through its real steps, up to where the weights would be fetched.

Uses vllm.config.VllmConfig
Uses vllm.model_executor.layers.attention.Attention
Uses vllm.model_executor.layers.fused_moe.RoutedExperts
Uses vllm.model_executor.layers.fused_moe.UnquantizedFusedMoEMethod
"""

import copy
import functools
import os
import re
from dataclasses import dataclass, field
from typing import Any

from graft.errors import GraftError
from graft.launch import stand_in
from graft.launch.serve import Command


@dataclass
class Rehearsal:
    refusal: str | None = None  # what would stop the boot
    config: Any = None  # vLLM's, if the boot got that far
    weight_bytes: int | None = None  # on all GPUs together
    backends: dict[str, list[str]] = field(default_factory=dict)
    doubt: str | None = None  # why the layers could not be looked at


def rehearse(command: Command) -> Rehearsal:
    """Needs `stand_in.install`."""
    result, before = Rehearsal(), dict(os.environ)
    _set_variables(command.variables())
    try:
        result.config = _configure(command.arguments)
        _build(result)
    except (ValueError, NotImplementedError) as error:
        result.refusal = _reason(error)
    except Exception as error:
        if result.config is None:
            raise GraftError(f"vLLM cannot read this model: {_reason(error)}") from error
        result.doubt = f"{type(error).__name__}: {_reason(error)}"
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
    from vllm.usage.usage_lib import UsageContext

    args = _parser().parse_args(arguments)
    args.model = args.model_tag
    return AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)


def _build(result: Rehearsal) -> None:
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    config = result.config
    loader, spec = DefaultModelLoader(config.load_config), config.speculative_config
    with stand_in.building(config):
        target = loader.create_model(config, config.model_config)
        result.backends = _backends(target)
        result.weight_bytes = _size(target)
        if spec is not None and spec.draft_model_config not in (None, config.model_config):
            result.weight_bytes += _drafter_size(loader, config)


def _drafter_size(loader: Any, config: Any) -> int:
    spec = config.speculative_config
    config.compilation_config.static_forward_context.clear()
    if spec.uses_target_hidden_states:
        drafter = loader.create_model(config, spec.draft_model_config)
        return _size(drafter, shared=("embed_tokens", "lm_head", "shared_head.head"))
    alone = copy.copy(config)
    alone.model_config = spec.draft_model_config
    alone.quant_config = config.get_quantization_config(alone.model_config, config.load_config)
    return _size(loader.create_model(alone, alone.model_config))


def _size(model: Any, shared: tuple[str, ...] = ()) -> int:
    """`shared` names the layers that a drafter takes from its target."""
    own = (each for name, each in model.named_parameters() if not any(s in name for s in shared))
    return sum(each.numel() * each.element_size() for each in own)


def _backends(model: Any) -> dict[str, list[str]]:
    modules = list(model.modules())
    attention = {m.get_attn_backend().get_name() for m in modules if hasattr(m, "get_attn_backend")}
    methods = (each.quant_method for each in modules if hasattr(each, "quant_method"))
    experts = {each.experts_cls.__name__ for each in methods if getattr(each, "experts_cls", None)}
    return {"attention": sorted(attention), "moe": sorted(experts)}


def _reason(error: Exception) -> str:
    """Without pydantic's wrapping."""
    details = error.errors() if hasattr(error, "errors") else [{"msg": str(error)}]
    return " ".join(re.sub(r"^Value error, ", "", details[0]["msg"]).split())
