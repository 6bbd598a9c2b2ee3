"""Dead drafts stay out of vLLM's count of verified tokens."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="        return num_drafted, num_verified\n",
    where="before",
    insert="num_verified = graft_hooks.count_verified(self, num_verified)",
)
