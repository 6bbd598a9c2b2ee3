"""An experiment may ask for decode graphs at several numbers of rows a request."""

from graft.patcher import Patch

PATCH = Patch(
    file="config/vllm.py",
    anchor="        num_new_sampled_tokens = decode_query_len - self.num_speculative_tokens\n",
    where="before",
    insert="""\
if graphs := graft_hooks.decode_graphs(self, decode_query_len):
    return graphs
""",
)
