# `kernel` is a module of scripts/bench/kernels, and each load holds the arguments of its `measure`.
attention:
  title: "Tree attention: µs a layer"
  method: >-
    The data is random, in Qwen3-8B's shape, and the KV is not in the L2 cache. Stock is causal
    FlashAttention on as many rows. A request's rows are its nodes plus one.
  kernel: attention
  ratios: &to-stock {graft: stock}
  loads:
    - {batch: 1, rows: [32, 64], context: 1024}
    - {batch: 1, rows: [64, 128], context: 16384}
    - {batch: 8, rows: 32, context: [1024, 16384]}
    - {batch: 8, rows: 128, context: 1024}
    - {batch: 32, rows: 8, context: 1024}
    - {batch: 64, rows: 4, context: 1024}
mla-attention:
  title: "MLA: µs a layer"
  method: >-
    The data is random, in the shape of one of DeepSeek-V3's eight ranks. Stock is FlashAttention 3.
    Other backends than `FLASH_ATTN_MLA`, and so an fp8 cache, get the portable kernel.
  kernel: mla
  ratios: {graft: stock, portable: stock}
  loads: [{context: [1000, 32000], batch: [1, 8], rows: [8, 16]}]
recurrent:
  title: "Recurrent layers: µs a layer"
  method: The data is random, and four tokens are accepted.
  kernel: recurrent
  loads:
    - {model: [Qwen3.5, Nemotron-H], batch: 1, rows: [32, 64]}
    - {model: [Qwen3.5, Nemotron-H], batch: 8, rows: 16}
    - {model: [Qwen3.5, Nemotron-H], batch: 32, rows: 4}
stages:
  title: "The other stages of a tree: µs a step"
  method: The batch is one request, with tuned scores, random data and Qwen3-8B's shape.
  kernel: stages
  loads: [{nodes: [63, 127], temperature: [0, 1]}]
topk:
  title: "Stable top-k: µs a call"
  method: The scores are random float32 values, and k is 2,048.
  kernel: topk
  ratios: *to-stock
  loads:
    - {phase: decode, rows: 1, length: 8192}
    - {phase: decode, rows: 8, length: [32768, 131072]}
    - {phase: decode, rows: 64, length: [8192, 65536]}
    - {phase: decode, rows: 256, length: 32768}
    - {phase: prefill, rows: 2048, length: 32768}
streams:
  title: "Streams: the API server's µs a token"
  method: >-
    A scripted engine gives 16 chat streams `step` tokens at a time. With a tool parser, graft hands
    them over one by one. Figures are medians of 21 rounds.
  kernel: streams
  ratios: {trees on: graft off}
  loads: [{parser: [none, hermes], step: [1, 4, 16]}]
