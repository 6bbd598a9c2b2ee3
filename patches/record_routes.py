"""A middleware records each request's route, inside those of vLLM and of the user."""

from graft.patcher import Patch

PATCH = Patch(
    file="entrypoints/launchers/app.py",
    anchor="    init_exception_handler(app)\n",
    where="after",
    insert="graft_hooks.record_routes(app)",
)
