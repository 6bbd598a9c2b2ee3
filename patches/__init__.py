"""Each script defines PATCH, which inserts one call to `graft.hooks` into vLLM."""
