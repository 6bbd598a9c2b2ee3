# scripts/bench/replay/command.py has every field.
no-drafter: &smol
  title: "No drafter: tokens a step"
  method: >-
    SmolLM2-360M-Instruct, in bfloat16, answers the first turn of three questions of each task of
    Spec-Bench (by Heming Xia and others), with at most 96 tokens. Trees have 63 nodes, and suffix
    decoding has 24 drafts. The shared table is from 60,000 tokens that answer the built-in
    prompts.
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  dtype: bfloat16
  table_tokens: 60000
  questions: 3
  tokens: 96
  temperatures: [0, 0.7]
no-drafter-1.7b:
  <<: *smol
  title: "No drafter, at 1.7B: tokens a step"
  method: The method is that of the smaller model, with SmolLM2-1.7B-Instruct.
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
