"""The engine's hooks need to know a request's HTTP route, which vLLM does not pass on."""

from contextvars import ContextVar

from starlette._utils import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send

_SCOPE: ContextVar[Scope | None] = ContextVar("graft_scope", default=None)
# The routes that generate, and whose body has a cache_salt.
_WITH_SALT = frozenset(
    {
        "/generative_scoring",
        "/inference/v1/generate",
        "/invocations",
        "/v1/chat/completions",
        "/v1/chat/completions/batch",
        "/v1/completions",
        "/v1/decisions",
        "/v1/messages",
        "/v1/responses",
        "/v1/systemone",
    }
)
# The routes whose stream is plain text unless the server has a tool or reasoning parser.
_CHATS = frozenset(
    {"/cohere/v2/chat", "/invocations", "/v1/chat/completions", "/v1/messages", "/v1/responses"}
)


class RouteRecorder:
    """The middleware shows a request's scope to its task, and to the tasks that it starts."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        previous = _SCOPE.set(scope)
        try:
            await self.app(scope, receive, send)
        finally:
            _SCOPE.reset(previous)


def takes_salt() -> bool:
    """Only some routes let a request have a cache salt. An unknown route counts as having none."""
    return _path() in _WITH_SALT


def may_parse() -> bool:
    """A parser may read a chat's stream if the server has one. An unknown route may have one."""
    scope, path = _SCOPE.get(), _path()
    if scope and path in _CHATS:
        return scope["app"].state.openai_serving_chat.parser_cls is not None
    return path != "/v1/completions"


def _path() -> str | None:
    return get_route_path(scope) if (scope := _SCOPE.get()) else None
