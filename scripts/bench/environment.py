"""Every engine and server of a benchmark starts from this environment."""

import os


def base_environment() -> dict[str, str]:
    """None of the caller's settings of graft reaches it, and it stays on this machine."""
    inherited = {name: value for name, value in os.environ.items() if "GRAFT_" not in name}
    return inherited | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
