# An engine with no `graft` settings is stock vLLM. scripts/bench/acceptance.py has every field.
scores:
  title: "Scores: tokens a step"
  method: Best-first trees have 63 nodes. The drafter's own scores are DDTree's rule.
  <<: &smol
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    drafter: HuggingFaceTB/SmolLM2-135M-Instruct
    depth: 4
  prompts: [chat]
  temperatures: [0, 1]
  tokens: 64
  engines:
    drafter's: {graft: {tree: best-first, nodes: 63, scores: drafter}}
    tuned: {graft: {tree: best-first, nodes: 63}}
builders:
  title: "Builders: tokens a step"
  method: Every tree has 16 nodes and width 4.
  <<: *smol
  prompts: [chat]
  tokens: 48
  engines:
    stock chain: {}
    star: {graft: {tree: star, width: 4, nodes: 16}}
    branches: {graft: {tree: branches, width: 4, nodes: 16}}
    best-first: {graft: {tree: best-first, width: 4, nodes: 16}}
one-path: &path
  title: "One path: tokens a step"
  method: >-
    All have 7 drafts, from the same drafter. `stock block` has probabilistic drafts and block
    rejection.
  <<: *smol
  depth: 7
  prompts: [chat, edit, agent]
  temperatures: [1]
  tokens: 64
  engines:
    one path: {graft: {tree: path, nodes: 7}}
    stock chain: {}
    stock block: &block
      chain: {draft_sample_method: probabilistic, rejection_sample_method: block}
  ratios: {one path: stock block}
long-path:
  <<: *path
  title: "One path of 15: tokens a step"
  method: Both have 15 drafts, from the same drafter. That is the most that one path has by default.
  depth: 15
  engines:
    one path: {graft: {tree: path, nodes: 15}}
    stock block: *block
memory:
  title: "Memory: tokens a step"
  method: >-
    The three scripted conversations are much alike, which favours the memory. Suffix decoding and
    the trees have 31 drafts.
  <<: *smol
  prompts: [agent]
  tokens: 48
  llm: {max_model_len: 512, max_num_seqs: 5}
  engines:
    stock suffix: {speculation: {method: suffix, num_speculative_tokens: 31}}
    stock chain: {}
    tree: {graft: {tree: best-first, nodes: 31}}
    tree with memory: {graft: {tree: best-first, nodes: 31, memory: 65536}}
truncated-drafts:  # needs --model and --drafter: a MoE pair
  title: "Truncation: tokens a step"
  method: The uncut run comes first, and trains the estimator.
  prompts: [tests/pairs/prompts.json]
  concurrency: 1
  llm: {moe_backend: triton}
  engines:
    graft: {graft: {trunc: 0}, controls: ["off", tau 0.1, tau 0.2, tau 0.3, tau 0.5]}
