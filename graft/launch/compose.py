"""Read and check the environment of compose.yaml's container, which is the user's whole .env."""

import os
import re
import shlex
import sys

from graft.errors import GraftError
from graft.launch.vllm_flags import VllmFlags
from graft.settings import SETTINGS

_COMMAND = "GRAFT_COMPOSE_COMMAND"
_CONFIG = "/etc/graft/vllm.yaml"  # where compose.yaml mounts VLLM_CONFIG
# Only the compose files and the recipes read these, and the settings' short names.
_COMPOSE_VARIABLES = frozenset(
    {
        *("MODEL", "VLLM_ARGS", "VLLM_CONFIG", "MODELS_DIR", "LORAS_DIR", "MODEL_CACHE"),
        *("HOST_IP", "PORT", "API_KEY", "GRAFANA_PORT", "HEAD", "WORKER"),
        *("TAG", "BASE_IMAGE", "RESTART", "COMPOSE_FILE"),
    }
)
_QUOTED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\[^\n]""", re.DOTALL)


def is_in_use() -> bool:
    return _COMMAND in os.environ


def command() -> list[str]:
    """Return the arguments that .env gives to `graft serve`. Outside compose there are none."""
    try:
        return shlex.split(os.environ.get(_COMMAND, ""))
    except ValueError as error:
        raise GraftError(f"MODEL and VLLM_ARGS cannot be split into words: {error}.") from None


def clean_environment() -> None:
    """Leave what is meant for vLLM and its libraries. In .env, a blank value is no value."""
    own = _COMPOSE_VARIABLES | {name.upper() for name in SETTINGS}
    for name, value in list(os.environ.items()):
        if re.search(r"\r(?!\n)", value):
            raise GraftError("The lines of .env end in a lone CR. Save it with LF or CRLF.")
        if name in own or not value.strip():
            del os.environ[name]
    _check_splitting(os.environ[_COMMAND])


def _check_splitting(text: str) -> None:
    bare = _QUOTED.sub("_", text)
    if re.search(r"\\\r?\n", bare):
        raise GraftError("A line of VLLM_ARGS ends in a backslash. In quotes, lines need none.")
    if found := re.search(r"[^\S \t\r\n]", bare):
        raise GraftError(
            f"VLLM_ARGS holds {found[0]!r}, which looks like a space and splits no words. Type a "
            "space there."
        )
    if found := re.search(r"[;&|<>]", bare):
        print(
            f"graft: compose has dropped all of VLLM_ARGS from its first bare {found[0]} on. "
            "Put single quotes around the value that holds it.",
            file=sys.stderr,
        )


def require_one_model(model: str, flags: VllmFlags) -> None:
    """Refuse a model in VLLM_CONFIG that differs from MODEL, which would silently win."""
    saved = flags.values.get("--model")
    if flags.config == _CONFIG and saved and str(saved) != model:
        raise GraftError(
            f"MODEL is {model}, and VLLM_CONFIG names the model {saved}. Set MODEL to that in "
            ".env, or take it out of the file."
        )


def require_no_gpu_was_picked() -> None:
    """Refuse to fall back to the emulator if the user has picked a GPU that is not there."""
    if picked := os.environ.get("CUDA_VISIBLE_DEVICES"):
        raise GraftError(
            f"CUDA_VISIBLE_DEVICES is {picked!r}, and the container has no such GPU. Use the "
            "numbers or UUIDs of `nvidia-smi -L`, or leave it blank."
        )
