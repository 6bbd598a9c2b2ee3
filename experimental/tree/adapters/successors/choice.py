"""--successors gets its default and is checked with the configuration, before any worker starts."""

from pathlib import Path

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from graft.engine.graph_limits import ranks_step_together
from graft.engine.limits import ranks_schedule_alone
from graft.errors import GraftError

from ...successors.table import load


def default_choice(config: VllmConfig) -> str | None:
    """To write a table takes a GPU, a tokenizer, and an engine that can step by itself."""
    has_tokenizer = not config.model_config.skip_tokenizer_init
    is_alone = not (_why_not_auto(config) or config.kv_transfer_config)
    return "auto" if current_platform.is_cuda() and has_tokenizer and is_alone else None


def check_choice(config: VllmConfig, choice: str) -> None:
    model = config.model_config
    if model.skip_tokenizer_init:
        raise GraftError("--successors needs the tokenizer. Leave out --skip-tokenizer-init.")
    if choice.lower() != "auto":
        load(Path(choice).expanduser())
    elif ranks := _why_not_auto(config):
        raise GraftError(
            f"{ranks} cannot write a table as they start. Make one with `graft learn`, and give "
            "its path to --successors."
        )


def _why_not_auto(config: VllmConfig) -> str | None:
    """Each of these ranks would stop writing by its own clock, and leave the others waiting."""
    if ranks_step_together(config):
        return "The data-parallel ranks of a MoE"
    return "The ranks of external_launcher" if ranks_schedule_alone(config) else None
