"""An idle data-parallel rank may run as many rows a request as the busy ones do."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="            assert num_tokens % self.decode_query_len == 0\n",
    where="after",
    insert="num_tokens = graft_hooks.idle_rows(self, num_tokens, allow_skip_drafts)",
)
