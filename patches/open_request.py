"""graft sees each API request in its own task, and chooses the collector of its outputs."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/engine/async_llm.py",
    anchor="        queue = RequestOutputCollector(params.output_kind, request.request_id)\n",
    where="after",
    insert="queue = graft_hooks.open_request(self, request, queue)",
)
