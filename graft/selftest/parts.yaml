# Each part's tests, the slowest part first. pytest leaves out those for the GPU or for the emulator.
dense-engine:
  tests:
    - tests/tree/test_gpu.py::test_output_differs_from_no_speculation_only_at_near_ties[ragged]
    - tests/tree/test_setups.py::test_synchronous_scheduling_and_a_star_from_dflash
hybrid-engine:
  tests:
    - tests/tree/test_gpu.py::test_output_differs_from_no_speculation_only_at_near_ties[delta-shared]
    - tests/tree/layers/test_hybrids.py::test_the_tokens_are_those_without_speculation_and_in_transformers[qwen3_5_with_mtp]
attention:
  tests:
    - tests/tree/layers/test_attention.py::test_a_node_sees_the_context_its_ancestors_and_itself[63-8-2-128-3]
    - tests/tree/layers/test_attention.py::test_a_node_sees_the_context_its_ancestors_and_itself[40-2-2-256-3]
    - tests/tree/layers/test_attention.py::test_a_node_sees_the_context_its_ancestors_and_itself[9-4-1-512-1]
    - tests/tree/layers/test_attention.py::test_a_sliding_window_counts_depth[4-3]
    - tests/tree/layers/test_attention.py::test_soft_caps_apply_and_sinks_count_once[16]
    - tests/tree/layers/test_attention.py::test_fp8_is_scaled_by_head[2]
    - tests/tree/layers/test_attention.py::test_e5m2
    - tests/tree/layers/test_attention.py::test_each_token_may_hold_its_own_scales[int8]
    - tests/tree/layers/test_attention.py::test_each_node_attends_to_the_latents_of_its_own_path[7-16-512-64-3-0]
    - tests/tree/layers/test_sparse.py::test_a_node_selects_among_the_context_and_its_ancestors_with_the_same_ties
recurrent:
  tests:
    - tests/tree/layers/test_recurrent.py::test_real_shapes_in_bfloat16
    - tests/tree/layers/test_recurrent.py::test_kda_at_its_real_shape_in_bfloat16
    - tests/tree/layers/test_recurrent.py::test_a_deep_path_that_repeats_one_key_keeps_its_precision
    - tests/tree/layers/test_sequences.py::test_a_prompt_that_repeats_one_key_keeps_its_precision
drafting:
  tests:
    - tests/tree/builders/test_best_first.py::test_a_chain_has_the_full_depth_in_the_first_slots
    - tests/tree/builders/test_survival.py
    - tests/tree/builders/test_tuned_kernel.py::test_a_chain_is_the_drafters_or_else_the_texts
    - tests/tree/builders/test_tuned_kernel.py::test_learning_takes_a_damped_newton_step_on_each_accepted_node
    - tests/tree/candidates/test_hints.py
    - tests/tree/candidates/test_memory_kernel.py::test_the_memorys_weights_are_learned_with_the_others
    - tests/tree/candidates/test_shortlist.py
    - tests/tree/sizing/test_shares.py
verifying:
  tests:
    - tests/tree/verify/test_compact.py
    - tests/tree/verify/test_history.py
    - tests/tree/verify/test_masks.py
    - tests/tree/verify/test_penalties.py
    - tests/tree/verify/test_place.py
    - tests/tree/verify/test_walk.py
top-k:
  needs: null
  tests:
    - tests/topk/test_stable_topk.py::test_a_row_does_not_depend_on_its_batch
    - tests/topk/test_stable_topk.py::test_strided_tensors_and_bounds_past_the_row
    - tests/topk/test_stable_topk.py::test_close_scores_in_one_bin_are_all_told_apart
    - tests/topk/test_stable_topk.py::test_a_cuda_graph_follows_new_scores_and_lengths
