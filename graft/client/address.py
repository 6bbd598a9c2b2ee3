"""The server's URL and API key, for the client commands."""

import os

from graft.errors import GraftError

DEFAULT_URL = "http://127.0.0.1:8000"


def root_of(url: str) -> str:
    """The server's base URL, without a closing slash or /v1."""
    if not url.lower().startswith(("http://", "https://")):
        raise GraftError(f"The URL must start with http:// or https://, and is {url!r}.")
    return url.rstrip("/").removesuffix("/v1")


def key_headers() -> dict[str, str]:
    key = os.environ.get("VLLM_API_KEY", "").strip()
    return {"Authorization": f"Bearer {key}"} if key else {}
