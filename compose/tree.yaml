# Verifies a tree of drafts. See docs/trees.md.
services:
  vllm:
    volumes:
      - ./experimental/tree:/opt/graft/experimental/tree:ro
    environment:
      GRAFT_DRAFTER: ${DRAFTER:-z-lab/Qwen3-8B-DFlash-b16}
      GRAFT_TREE: ${TREE:-best-first}
      GRAFT_NODES: ${NODES:-}
      GRAFT_MAX_NODES: ${MAX_NODES:-}
      GRAFT_WIDTH: ${WIDTH:-}
      GRAFT_SCORES: ${SCORES:-}
