"""Experiments attach to the model runner, each time that it gets a KV cache."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="""\
        self.model_state.initialize_kv_cache(self.kv_cache_config, self.block_tables)
""",
    where="after",
    insert="graft_hooks.attach(self)",
)
