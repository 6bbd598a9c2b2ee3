"""graft: patches and experiments for a pinned vLLM."""

from graft.moved import keep_names

keep_names(
    __name__,
    {
        "baked": "launch.baked",
        "drafter": "launch.drafter",
        "serve": "launch.serve",
    },
)
