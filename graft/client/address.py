"""Parse a server's URL, and keep its secrets out of everything that is printed or stored."""

import base64
import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit

from graft.errors import GraftError

DEFAULT_URL = "http://127.0.0.1:8000"


@dataclass(frozen=True)
class Address:
    """An address sends its login and query to the server, and never prints them."""

    public: str
    query: str = field(repr=False)
    login: bytes | None = field(repr=False)

    @classmethod
    def of(cls, url: str) -> "Address":
        """Parse the server's base URL, and drop a closing slash or /v1."""
        if not url.lower().startswith(("http://", "https://")):
            raise GraftError(
                f"The URL must start with http:// or https://, and is {without_secrets(url)!r}."
            )
        try:
            parts = urlsplit(url)
            is_sound = parts.hostname and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound or url.count("@") != parts.netloc.count("@"):
            raise GraftError(
                "The URL has no valid host and port. In a password or a query, write "
                "/ ? # @ as %2F %3F %23 %40."
            )
        login, _, host = parts.netloc.rpartition("@")
        root = f"{parts.scheme}://{host}{parts.path.rstrip('/').removesuffix('/v1')}"
        pair = unquote_to_bytes(login if ":" in login else f"{login}:")
        return cls(root, parts.query, pair if login else None)

    def __str__(self) -> str:
        return self.public

    def target(self, path: str) -> str:
        """Return the URL that a request is sent to. The login goes in `headers`."""
        return f"{self.public}{path}?{self.query}" if self.query else self.public + path

    def headers(self) -> dict[str, str]:
        """Return the Authorization header. The URL's own login wins over the API key."""
        if self.login:
            return {"Authorization": f"Basic {base64.b64encode(self.login).decode()}"}
        key = os.environ.get("VLLM_API_KEY", "").strip()
        if not key.isprintable():
            raise GraftError("VLLM_API_KEY holds a line break or another control character.")
        return {"Authorization": f"Bearer {key}"} if key else {}


def without_secrets(text: str) -> str:
    """Strip the login, query and fragment from any text that may be a URL."""
    return re.split(r"[?#]", re.sub(r"(?s)^(\w+://)?.*@", r"\1", text))[0]


def without_queries(message: str) -> str:
    """Strip the queries from a message, since HTTP libraries and proxies quote the failed URL."""
    return re.sub(r"(?<=[\w/])\?[^\s'\"<]+", "", message)
