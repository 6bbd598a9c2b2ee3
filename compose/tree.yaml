# Verifies a tree of drafts. See docs/guide/trees.md.
services:
  vllm:
    volumes:
      - ./experimental/tree:/opt/graft/experimental/tree:ro
    environment:
      # With DRAFTER blank, this model gets this drafter, and any other model gets none.
      GRAFT_DEFAULT_PAIR: Qwen/Qwen3-8B z-lab/Qwen3-8B-DFlash-b16
      GRAFT_TREE: ${TREE:-${GRAFT_TREE:-best-first}}
      GRAFT_NODES: ${NODES:-${GRAFT_NODES:-}}
      GRAFT_MAX_NODES: ${MAX_NODES:-${GRAFT_MAX_NODES:-}}
      GRAFT_WIDTH: ${WIDTH:-${GRAFT_WIDTH:-}}
      GRAFT_QUANTIZE_DRAFTER: ${QUANTIZE_DRAFTER:-${GRAFT_QUANTIZE_DRAFTER:-}}
      GRAFT_DRAFTER_WINDOW: ${DRAFTER_WINDOW:-${GRAFT_DRAFTER_WINDOW:-}}
      GRAFT_SCORES: ${SCORES:-${GRAFT_SCORES:-}}
      GRAFT_MEMORY: ${MEMORY:-${GRAFT_MEMORY:-}}
      GRAFT_SUCCESSORS: ${SUCCESSORS:-${GRAFT_SUCCESSORS:-}}
