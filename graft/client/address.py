"""The server's URL, API key and model, for the client commands."""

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


def first_model(listing: object, url: str) -> str:
    """`listing` is the answer to /v1/models."""
    match listing:
        case {"data": [{"id": str(name)}, *_]}:
            return name
    raise GraftError(
        f"{url}/v1/models lists no model: {str(listing)[:200]}. "
        "Check the URL, or name the model with --model."
    )
