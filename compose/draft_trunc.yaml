# Speeds up a MoE by skipping unlikely drafts. Set MODEL and DRAFTER in .env.
# See docs/guide/truncation.md.
services:
  vllm:
    volumes:
      - ./experimental/draft_trunc:/opt/graft/experimental/draft_trunc:ro
    environment:
      GRAFT_TRUNC: ${TRUNC:-${GRAFT_TRUNC:-0.3}}
      GRAFT_LIVE: ${LIVE:-${GRAFT_LIVE:-}}
      GRAFT_UNCUT_EVERY: ${UNCUT_EVERY:-${GRAFT_UNCUT_EVERY:-}}
      GRAFT_TRUNC_LOG: ${TRUNC_LOG:-${GRAFT_TRUNC_LOG:-}}
