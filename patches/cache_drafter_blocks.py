"""A drafter with a sliding window keeps an answer's KV blocks for the prefix cache."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/core/single_type_kv_cache_manager.py",
    anchor="""\
        self.block_pool.cache_full_blocks(
            request=request,
            blocks=self.req_to_blocks[request.request_id],
            num_cached_blocks=num_cached_blocks,
""",
    where="before",
    insert="""\
block_mask = graft_hooks.cache_drafter_blocks(self, request, num_cached_blocks, block_mask)
""",
)
