"""Every route but four asks for the API key. vLLM itself guards only a few prefixes.

`graft serve` names `Guard` in vLLM's --middleware, so this works on an unpatched vLLM too.
"""

from functools import partial

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

OPEN_PATHS = frozenset({"/health", "/ping", "/version", "/metrics"})


class Guard:
    """The guard puts its check just before the router, on the server's first event.

    vLLM wraps each --middleware around those of the config file and around CORS. A check in that
    place would refuse preflights, and miss the path or the header that an inner middleware sets.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app, self.is_installed = app, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.is_installed:
            router, flags = scope["app"].router, scope["app"].state.args
            # A blank --api-key, as from an unset shell variable, does not cancel VLLM_API_KEY.
            keys = [*filter(None, flags.api_key or [])] or [*filter(None, [envs.VLLM_API_KEY])]
            if keys:
                checker = AuthenticationMiddleware(router.middleware_stack, keys)
                router.middleware_stack = partial(_route_or_refuse, checker)
            self.is_installed = True
        await self.app(scope, receive, send)


async def _route_or_refuse(
    checker: AuthenticationMiddleware, scope: Scope, receive: Receive, send: Send
) -> None:
    is_open = scope["type"] == "lifespan" or (
        scope["type"] == "http" and get_route_path(scope).removesuffix("/") in OPEN_PATHS
    )
    if is_open or checker.verify_token(Headers(scope=scope)):
        await checker.app(scope, receive, send)
    else:
        await JSONResponse({"error": "Unauthorized"}, status_code=401)(scope, receive, send)
