# Drafts several branches at once, and verifies them as a tree. Needs an EAGLE-3, MTP or standalone
# DRAFTER in .env. See docs/guide/trees.md#branches.
services:
  vllm:
    volumes:
      - ./experimental/tree:/opt/graft/experimental/tree:ro
      - ./experimental/branch_draft:/opt/graft/experimental/branch_draft:ro
    environment:
      GRAFT_TREE: ${TREE:-${GRAFT_TREE:-best-first}}
      GRAFT_NODES: ${NODES:-${GRAFT_NODES:-}}
      GRAFT_MAX_NODES: ${MAX_NODES:-${GRAFT_MAX_NODES:-}}
      GRAFT_WIDTH: ${WIDTH:-${GRAFT_WIDTH:-}}
      GRAFT_QUANTIZE_DRAFTER: ${QUANTIZE_DRAFTER:-${GRAFT_QUANTIZE_DRAFTER:-}}
      GRAFT_SCORES: ${SCORES:-${GRAFT_SCORES:-}}
      GRAFT_MEMORY: ${MEMORY:-${GRAFT_MEMORY:-}}
      GRAFT_DRAFT_PATH: ${DRAFT_PATH:-${GRAFT_DRAFT_PATH:-}}
