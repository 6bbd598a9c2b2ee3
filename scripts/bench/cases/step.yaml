# An engine with no `graft` settings is stock vLLM. scripts/bench/step.py has every field.
dense:
  title: "Dense: ms a step"
  method: All sides have a DFlash drafter.
  pairs: &qwen3 {Qwen3-8B: {target: QWEN3_8B, drafter: QWEN3_8B_DFLASH}}
  prepare: [scramble]
  tokens: 64
  together: 3
  loads: [{batch: 1, context: [1024, 16384]}, {batch: 8, context: 1024}]
  engines:
    stock chain of 15: {}
    no speculation: {chain: null}
    graft:
      graft: {tree: best-first, max_nodes: 127}
      controls: [nodes 63, nodes 127]
one-path:
  title: "One path: ms a step"
  method: Both sides have a DFlash drafter, and 15 drafts.
  pairs: {Qwen3-8B: {target: QWEN3_8B, drafter: QWEN3_8B_DFLASH, kv_gib: 7}}
  prepare: [scramble]
  tokens: 64
  loads: [{batch: [1, 8, 32], context: 1024}]
  engines:
    stock chain: {}
    one path: {graft: {tree: path, nodes: 15}}
no-acceptance:
  title: "When no draft is accepted: tokens a second"
  method: The drafter is always wrong, so graft turns speculation off. There is no HTTP server.
  pairs: *qwen3
  prepare: [scramble]
  probe: throughput
  tokens: 80
  rounds: 9
  together: 3
  loads: [{batch: [1, 8, 64], context: 32}]
  engines:
    no speculation: {chain: null}
    graft: {graft: {tree: best-first}}
    stock chain: {}
    stock adaptive: {chain: {enable_adaptive_verification: true}}
long: &long
  title: "Long contexts, with no draft accepted: ms a token"
  method: All sides that draft have a DFlash drafter, which is always wrong.
  pairs:
    Qwen3-8B:
      {target: QWEN3_8B, drafter: QWEN3_8B_DFLASH, kv_gib: 21, changes: &far {max_position_embeddings: 131072}}
    Qwen3.5-9B: {target: QWEN3_5_9B, drafter: QWEN3_5_9B_DFLASH, kv_gib: 10, changes: *far}
  prepare: [scramble]
  tokens: 48
  rounds: 2
  together: 1
  loads: [{batch: 1, context: [32000, 128000]}]
  engines:
    no speculation: {chain: null}
    graft: {graft: {tree: best-first}}
long-trees:
  <<: *long
  title: "Long contexts, with drafts: ms a step"
  engines:
    stock chain of 15: {}
    nodes 31: {graft: {tree: best-first, nodes: 31}}
long-window:
  <<: *long
  title: "Long contexts, with a drafter's window: ms"
  engines:
    whole: {graft: {tree: best-first, nodes: 31}}
    window: {graft: {tree: best-first, nodes: 31, drafter_window: 4096}}

hybrid: &hybrid
  title: "Hybrids: ms a step"
  method: Both sides have a DFlash drafter.
  pairs:  # The stock chain keeps a state for each draft, so the caches are large.
    Qwen3.5-9B: {target: QWEN3_5_9B, drafter: QWEN3_5_9B_DFLASH, kv_gib: 12}
    Nemotron-H-8B: {target: NEMOTRON_H_8B, drafter: NEMOTRON_H_8B_DFLASH, kv_gib: 16}
  prepare: [scramble]
  tokens: 80
  loads: [{batch: 1, context: 1000}, {batch: 8, context: 1000, skip: nodes 63}]
  engines:
    stock chain of 15: {}
    graft: {graft: &trees {tree: best-first, max_nodes: 63}, controls: [nodes 15, nodes 63]}
hybrid-idle:
  <<: *hybrid
  title: "Hybrids with speculation off: ms a step"
  method: graft keeps its DFlash drafter loaded.
  loads: [{batch: [1, 8, 64], context: 256}]
  engines:
    no speculation: {chain: null}
    graft: {graft: *trees, controls: [nodes 0]}
hybrid-capacity:
  <<: *hybrid
  title: "Hybrids: requests that decode at once"
  method: The caches have 12 and 16 GiB.
  probe: capacity
  tokens: 1000
  rounds: 1
  loads: [{batch: 48, context: 4000}]
  engines:
    stock chain of 15: {}
    graft: {graft: *trees, controls: [nodes 63]}

mla: &mla
  title: "Sparse MLA: ms a step"
  method: Both sides have a DFlash drafter. The layers share their experts, and drafts are random.
  pairs:  # With fewer layers, a step would wait for the CPU.
    24 layers of one of DeepSeek-V3.2's eight ranks:
      {target: DEEPSEEK_V32_RANK, drafter: DEEPSEEK_V32_DFLASH, kv_gib: 11, changes: {num_hidden_layers: 24}}
  llm: {load_format: graft_shared_experts}
  prepare: [scramble, draw_drafts]
  tokens: 32
  loads: [{batch: [1, 8], context: [1000, 32000]}]
  engines:
    stock chain of 7: {chain: {num_speculative_tokens: 7}}
    graft: {graft: {tree: best-first, max_nodes: 15}, controls: [nodes 7]}
mla-prefill:
  title: "MLA: ms a step with a prefill"
  method: >-
    Each step prefills 256 tokens of a prompt, beside trees of 7 nodes, with torch.compile. The
    layers share their experts. `pieces` is `cudagraph_mode=FULL_AND_PIECEWISE`, vLLM's default.
  pairs:
    DeepSeek-V2-Lite with half of its experts: {target: DEEPSEEK_V2_LITE, kv_gib: 1.5}
  llm:
    load_format: graft_shared_experts
    compilation_config: {}
    long_prefill_token_threshold: 256
    max_model_len: 40000
    max_num_seqs: 16
  prepare: [scramble]
  probe: prefills
  tokens: 256
  loads: [{batch: 8, context: [16, 8000, 32000]}]
  engines:
    pieces:
      graft: &seven {tree: best-first, nodes: 7}
      llm: {compilation_config: {cudagraph_mode: FULL_AND_PIECEWISE}}
    default: {graft: *seven}
mla-mtp:
  <<: *mla
  title: "Sparse MLA beside a short chain: ms a step"
  method: Both sides draft with the MTP head. The layers share their experts, and drafts are random.
  pairs:
    24 layers of one of DeepSeek-V3.2's eight ranks:
      target: DEEPSEEK_V32_RANK
      drafter: DEEPSEEK_V32_RANK
      kv_gib: 11
      changes: {num_hidden_layers: 24, num_nextn_predict_layers: 1}
  depth: 3
  rounds: 2
  engines:
    stock chain of 3: {}
    graft:
      graft: {tree: best-first, max_nodes: 15, trunc: 0}
      controls: [nodes 7 tau 0, nodes 7 live 3, nodes 15 tau 0, nodes 15 live 7]
kda:
  title: "GLM-5.3-Flash: ms a step"
  method: All sides draft with the MTP head, as deep as they have drafts. None is accepted.
  pairs:
    8 layers of one of GLM-5.3-Flash's four ranks:
      {target: GLM_5_3_FLASH_RANK, drafter: GLM_5_3_FLASH_RANK}
  llm: {language_model_only: true}
  prepare: [scramble, draw_drafts]
  tokens: 48
  together: 6
  loads: [{batch: [1, 8], context: 6000}]
  engines:
    default chain of 7: {chain: &deep {num_speculative_tokens: 7}}
    best chain of 7: {chain: *deep, llm: &flash {attention_backend: FLASH_ATTN_MLA_SPARSE}}
    7 nodes: {chain: *deep, graft: {tree: best-first, nodes: 7}}
    default chain of 15: {chain: &deeper {num_speculative_tokens: 15}}
    best chain of 15: {chain: *deeper, llm: *flash}
    15 nodes: {chain: *deeper, graft: {tree: best-first, nodes: 15}}
  ratios: {7 nodes: best chain of 7, 15 nodes: best chain of 15}

eagle3: &branches
  title: "Branches with EAGLE-3: ms of drafting"
  method: >-
    The time runs from the target's output to the tree, at depth 7, with torch.compile and a cold
    L2 cache.
  pairs:
    Qwen3-8B's EAGLE-3:
      {target: QWEN3_8B, drafter: QWEN3_8B_EAGLE3, kv_gib: 1, changes: {num_hidden_layers: 4}}
  depth: 7
  probe: drafting
  tokens: 32
  together: 4
  llm: &compiled
    load_format: graft_random
    enable_prefix_caching: false
    compilation_config: {cudagraph_mode: FULL_DECODE_ONLY}
  loads: [{batch: [1, 4], context: 1024}, {batch: 1, context: 16384}]
  engines:
    stock chain: {}
    4 branches: {graft: &four {tree: branches, width: 4, nodes: 28}}
    best-first: {graft: {tree: best-first, width: 4, nodes: 28}}
assistant:
  <<: *branches
  title: "Branches with Gemma-4's assistant: ms of drafting"
  pairs: {a small Gemma-4's assistant: {target: GEMMA4_STUB, drafter: GEMMA4_ASSISTANT, kv_gib: 1}}
  llm: {<<: *compiled, attention_backend: TRITON_ATTN}
  engines:
    stock chain: {}
    1 branch, kernel: {graft: {tree: branches, width: 1, nodes: 7, draft_path: kernel}}
    4 branches, kernel: {graft: {<<: *four, draft_path: kernel}}
    4 branches, loop: {graft: {<<: *four, draft_path: loop}}

truncation:  # needs --trunc-log, and 70 GiB
  title: Truncation
  method: The acceptance is replayed from a trained pair's log. The engines do not alternate.
  pairs: {Qwen3-30B-A3B: {target: QWEN3_30B_A3B, drafter: QWEN3_30B_A3B_DFLASH}}
  llm: {moe_backend: triton}
  prepare: [replay]
  shows_tokens: true
  tokens: 400
  together: 1
  loads: [{batch: [1, 8], context: 1024}]
  engines:
    stock chain of 15: {}
    graft: {graft: {trunc: 0}, controls: ["off", tau 0.1, tau 0.3, tau 0.5]}
    stock adaptive: {chain: {enable_adaptive_verification: true}}
    nodes auto:
      graft: {tree: best-first, max_nodes: 15}
      llm: {compilation_config: {mode: 0, cudagraph_mode: FULL}}

topk-step:
  title: "Stable top-k: ms a step"
  pairs: {four layers of DeepSeek-V3.2: {target: SPARSE_MLA}}
  loads: [{batch: 1, context: [6000, 32000]}]
  engines:
    stock: {}
    graft: {graft: {stable_topk: 1}}
