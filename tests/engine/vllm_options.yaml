# Every option of vLLM's engine, by its config class and by what it means for graft.
#
#   refused:   some feature stops the boot at some value of it
#   followed:  graft reads it or sets it
#   unrelated: graft works alike at any value, or it matters only beside a refused option
#
# Before you class a new option as unrelated, read what it does to a step with drafts.

VllmConfig:
  refused: [aux_output_config, engram_config, lora_config, watermark_config, diffusion_config,
    additional_config]
  followed: [kv_transfer_config]
  unrelated: [model_config, cache_config, parallel_config, scheduler_config, device_config,
    load_config, offload_config, attention_config, mamba_config, kernel_config, speculative_config,
    structured_outputs_config, observability_config, logging_config, quant_config,
    compilation_config, profiler_config, kv_events_config, ec_events_config, ec_transfer_config,
    ec_manager_config, reasoning_config, instance_id, optimization_level, performance_mode,
    model_share_config, weight_transfer_config, watchdog_config, shutdown_timeout]

ModelConfig:
  refused: [runner, enable_trace_replay, logits_processors, pooler_config]
  followed: [dtype, max_model_len, return_sampling_mask, logprobs_mode, use_fp64_gumbel]
  unrelated: [model, model_weights, convert, tokenizer, tokenizer_mode, trust_remote_code, seed,
    hf_config_path, allowed_local_media_path, allowed_media_domains, revision, code_revision,
    tokenizer_revision, spec_target_max_model_len, quantization, quantization_config,
    allow_deprecated_quantization, enforce_eager, max_logprobs, disable_sliding_window,
    skip_tokenizer_init, enable_prompt_embeds, served_model_name, config_format, hf_token,
    hf_overrides, model_class_overrides, generation_config, override_generation_config,
    masked_token_ids, enable_sleep_mode, sleep_preserve_parameter_names, sleep_mode_backend,
    sleep_mode_offload_cudagraph, enable_nccl_comm_suspend, checkpoint_prepare_on_startup,
    enable_cumem_allocator, model_impl, io_processor_plugin, renderer_num_workers,
    multimodal_config]

MultiModalConfig:
  refused: [mm_encoder_only]
  unrelated: [language_model_only, limit_per_prompt, enable_mm_embeds, media_io_kwargs,
    mm_processor_kwargs, mm_device_do_normalize, mm_processor_cache_gb, mm_processor_cache_type,
    mm_hasher_algorithm, mm_shm_cache_max_object_size_mb, mm_shm_cache_buffer_name,
    mm_encoder_tp_mode, mm_encoder_attn_backend, mm_encoder_attn_dtype, mm_encoder_fp8_scale_path,
    mm_encoder_fp8_scale_save_path, mm_encoder_fp8_scale_save_margin,
    mm_encoder_fp8_scale_save_every_wrap, interleave_mm_strings, skip_mm_profiling,
    video_pruning_rate, video_pruning_method, mm_tensor_ipc, allow_missing_mm_embeddings,
    mm_ipc_gpu_memory_gb]

CacheConfig:
  refused: [cache_dtype, mamba_ssm_cache_dtype, use_replayssm, kv_sharing_fast_prefill,
    kv_offloading_backend]
  followed: [block_size, gpu_memory_utilization, enable_prefix_caching, mamba_block_size,
    mamba_cache_dtype, kv_cache_memory_bytes, kv_offloading_size]
  unrelated: [prefix_match_unit, is_attention_free, num_gpu_blocks_override, sliding_window,
    prefix_caching_hash_algo, prefix_cache_retention_interval, kv_cache_dtype_skip_layers,
    mamba_page_size_padded, skip_page_size_padded, enable_mamba_shared_prefix_checkpoint,
    replayssm_buffer_len, swa_bounded_replay, enable_extensible_kv_cache]

ParallelConfig:
  refused: [pipeline_parallel_size, prefill_context_parallel_size, data_parallel_size, enable_hc_sp,
    enable_batch_sharded_sampling, enable_eplb, eplb_config, enable_elastic_ep, enable_dbo,
    ubatch_size, worker_cls, decode_context_parallel_size, enable_fault_tolerance,
    fault_tolerance_config]
  followed: [tensor_parallel_size, distributed_executor_backend]
  unrelated: [data_parallel_size_local, data_parallel_rank, data_parallel_rank_local,
    data_parallel_master_ip, data_parallel_rpc_port,
    data_parallel_coordinator_startup_timeout_seconds, dp_sync_interval, data_parallel_master_port,
    data_parallel_backend, data_parallel_external_lb, data_parallel_hybrid_lb, is_moe_model,
    enable_expert_parallel, enable_ep_weight_filter, expert_placement_strategy, all2all_backend,
    all2all_timeout_seconds, mori_ep_v2, max_parallel_loading_workers, disable_custom_all_reduce,
    enable_shm_tensor_arena, elastic_ep_max_dp_size, dbo_decode_token_threshold,
    dbo_prefill_token_threshold, dbo_schedule, disable_nccl_for_dp_synchronization,
    ray_workers_use_nsight, ray_runtime_env, placement_group, worker_extension_cls, master_addr,
    master_port, node_rank, nnodes, numa_bind, numa_bind_nodes, numa_bind_cpus,
    assigned_physical_gpu_ids, distributed_timeout_seconds, cpu_distributed_timeout_seconds, rank,
    dcp_kv_cache_interleave_size, dcp_comm_backend, dcp_q_replicate, cp_kv_cache_interleave_size]

SchedulerConfig:
  refused: [scheduler_cls, async_scheduling]
  followed: [max_num_batched_tokens, max_num_scheduled_tokens, max_num_seqs]
  unrelated: [runner_type, max_num_active_seqs, max_num_inflight_kv_loads,
    max_async_kv_loads_per_step, long_prefill_token_threshold,
    long_prefill_token_threshold_adaptive, pp_microbatch_min_tokens, max_num_queued_reqs,
    max_num_queued_tokens, enable_chunked_prefill, is_multimodal_model, encoder_cache_size, policy,
    disable_chunked_mm_input, disable_hybrid_kv_cache_manager, scheduler_reserve_full_isl,
    watermark, prefill_schedule_interval, enable_prefill_hold, prefill_hold_ttft_weight,
    prefill_hold_max_wait, cache_aware_admission_window, cache_aware_admission_threshold,
    async_scheduling_depth, stream_interval]

DeviceConfig:
  unrelated: [device]

LoadConfig:
  followed: [load_format]
  unrelated: [download_dir, safetensors_load_strategy, safetensors_prefetch_num_threads,
    safetensors_prefetch_block_size, model_loader_extra_config, device, ignore_patterns,
    use_tqdm_on_load, release_weight_page_cache, pt_load_map_location, shuffle_safetensors_files]

OffloadConfig:
  unrelated: [offload_backend, uva, prefetch]

UVAOffloadConfig:
  refused: [cpu_offload_gb]
  unrelated: [cpu_offload_params]

PrefetchOffloadConfig:
  refused: [offload_group_size]
  unrelated: [offload_num_in_group, offload_prefetch_step, offload_params]

AttentionConfig:
  refused: [backend, sparse_mla_shard_q_mode, hisparse_config, use_non_causal]
  followed: [sparse_mla_force_mqa]
  unrelated: [minimax_m3_msa_decode_backend, backend_per_kind, flash_attn_version,
    flash_attn_max_num_splits_for_cuda_graph, tokenspeed_mla_min_split_kv,
    tq_max_kv_splits_for_cuda_graph, use_trtllm_attention, disable_flashinfer_q_quantization,
    mla_prefill_backend, use_prefill_query_quantization, flashinfer_paged_backend,
    trtllm_ragged_backend, indexer_kv_dtype, indexer_decode_cp, indexer_sparse_logits,
    indexer_logits_dtype, sparse_mla_shard_q, sparse_mla_shard_q_min_tokens, minimax_m3_indexer_cp,
    sparse_mla_prefill_workspace_factor, flex_attn_block_m, flex_attn_block_n,
    flex_attn_q_block_size, flex_attn_kv_block_size]

MambaConfig:
  refused: [enable_stochastic_rounding]
  unrelated: [backend, stochastic_rounding_philox_rounds, ssu_algorithm, prefill_backend]

KernelConfig:
  refused: [monokernel, amd_kernels, moe_backend]
  unrelated: [ir_op_priority, enable_flashinfer_autotune, enable_flashinfer_mm_encoder_autotune,
    enable_rocm_segmented_attn_autotune, enable_rocm_aiter_gemm_warmup, enable_cutedsl_warmup,
    enable_jit_warmup, deepep_v2_do_expand, deepep_v2_do_cpu_sync, step5_attention_backend,
    sparse_indexer_topk_backend, flashinfer_sparse_mla_kernel, linear_backend,
    linear_backend_per_quant, rdna_hybrid_w4a16_prefill_dequant, b12x_moe_uncompressed_scales]

IrOpPriorityConfig:
  unrelated: [rms_norm, fused_add_rms_norm, gelu_and_mul_sparse, rotary_embedding,
    rotary_embedding_query_only]

LoRAConfig:
  unrelated: [max_lora_rank, max_expert_lora_rank, max_loras, split_k_reduction,
    fully_sharded_loras, max_cpu_loras, lora_dtype, target_modules, enable_embedding_modules,
    default_mm_loras, enable_tower_connector_lora, specialize_active_lora,
    enable_mixed_moe_lora_format, enable_moe_shared_loras, max_lora_cls_labels]

SpeculativeConfig:
  refused: [method, use_local_argmax_reduction, rejection_sample_method,
    enable_adaptive_verification, prefill_skip_draft_verification, prefill_context_kv_only,
    draft_sample_method]
  followed: [num_speculative_tokens, model, num_speculative_tokens_per_batch_size,
    draft_model_config, dspark_draft_topk, speculator_options]
  unrelated: [enforce_eager, subfolder, draft_tensor_parallel_size,
    draft_decode_context_parallel_size, draft_enable_eplb, tensor_parallel_size, quantization,
    moe_backend, attention_backend, kv_cache_dtype, max_model_len, revision, code_revision,
    index_share_for_mtp_iteration, draft_lm_head_quantization, prompt_lookup_max, prompt_lookup_min,
    parallel_drafting, target_model_config, target_parallel_config, draft_parallel_config,
    suffix_decoding_max_tree_depth, suffix_decoding_max_cached_requests,
    suffix_decoding_corpus_tokens, suffix_decoding_max_spec_factor, suffix_decoding_min_token_prob,
    draft_load_config, synthetic_acceptance_rates, synthetic_acceptance_length,
    draft_temperature_scale, xpress_topc, fly_window_size, fly_entropy_threshold, fly_entropy_top_k]

StructuredOutputsConfig:
  unrelated: [backend, disable_any_whitespace, disable_additional_properties, reasoning_parser,
    reasoning_parser_plugin, enable_in_reasoning]

ObservabilityConfig:
  unrelated: [show_hidden_metrics_for_version, otlp_traces_endpoint, collect_detailed_traces,
    per_request_spec_decode_metrics, kv_cache_metrics, kv_cache_metrics_sample,
    custom_histogram_buckets, cudagraph_metrics, enable_layerwise_nvtx_tracing, enable_mfu_metrics,
    enable_mm_processor_stats, enable_logging_iteration_details, jit_monitor_mode,
    jit_monitor_verbose]

LoggingConfig:
  unrelated: [log_level, formatter, configure_logging, pylogging_config_file]

CompilationConfig:
  followed: [cudagraph_mode, cudagraph_capture_sizes, prefill_cudagraph_capture_token_sizes,
    max_prefill_cudagraph_capture_tokens, decode_cudagraph_capture_request_sizes,
    max_decode_cudagraph_capture_requests, max_decode_cudagraph_capture_tokens,
    max_cudagraph_capture_size]
  unrelated: [mode, debug_dump_path, cache_dir, compile_cache_save_format, backend, custom_ops,
    ir_enable_torch_wrap, splitting_ops, compile_mm_encoder, cudagraph_mm_encoder,
    encoder_cudagraph_token_budgets, encoder_cudagraph_max_token_budget,
    encoder_cudagraph_max_vision_items_per_batch, encoder_cudagraph_max_frames_per_batch,
    cudagraph_decoder_replay, decoder_replay_cudagraph_capture_sizes, decoder_replay_trim_threshold,
    compile_sizes, compile_ranges_endpoints, inductor_compile_config, inductor_passes,
    use_breakable_cudagraph, cudagraph_num_of_warmups, cudagraph_copy_inputs,
    cudagraph_specialize_lora, use_inductor_graph_partition, pass_config, dynamic_shapes_config,
    fast_moe_cold_start]

PassConfig:
  refused: [fuse_attn_quant]
  unrelated: [fuse_norm_quant, fuse_act_quant, eliminate_noops, fuse_allreduce_rms,
    enable_qk_norm_rope_fusion, fuse_rope_kvcache_cat_mla, fuse_act_padding, fuse_mla_dual_rms_norm,
    fuse_rope_kvcache, fuse_qk_norm_rope_kvcache, rope_kvcache_fusion_max_token_num,
    fi_allreduce_fusion_max_size_mb]

DynamicShapesConfig:
  unrelated: [type, evaluate_guards, assume_32_bit_indexing]

ProfilerConfig:
  unrelated: [profiler, torch_profiler_dir, torch_profiler_activities, proton_profiler_dir,
    proton_context, proton_data, proton_backend, proton_mode, proton_hook, proton_output_format,
    proton_graph_attribution, torch_profiler_with_stack, torch_profiler_with_flops,
    torch_profiler_use_gzip, torch_profiler_dump_cuda_time_total, torch_profiler_record_shapes,
    torch_profiler_with_memory, capture_torch_profiler, detailed_trace_annotation, ignore_frontend,
    delay_iterations, max_iterations, warmup_iterations, active_iterations, wait_iterations]

KVTransferConfig:
  refused: [kv_connector, kv_connector_extra_config, kv_connector_module_path]
  unrelated: [engine_id, kv_buffer_device, kv_role, kv_port, enable_permute_local_kv,
    kv_load_failure_policy, enable_kv_checksum]

KVEventsConfig:
  unrelated: [enable_kv_cache_events, publisher, endpoint, replay_endpoint, buffer_steps, hwm,
    max_queue_size, topic]

ECEventsConfig:
  unrelated: [publisher, endpoint, replay_endpoint, buffer_steps, hwm, max_queue_size, topic,
    enable_ec_cache_events]

ECTransferConfig:
  unrelated: [ec_connector, engine_id, ec_buffer_device, ec_buffer_size, ec_role, ec_ip, ec_port,
    ec_connector_extra_config, ec_connector_module_path]

EncoderCacheManagerConfig:
  unrelated: [encoder_cache_manager_cls, manager_config]

ReasoningConfig:
  unrelated: [reasoning_parser, reasoning_start_str, reasoning_end_str]

ModelShareConfig:
  unrelated: [peers, ranks_per_node, export, port, token_file, token, fallback]

WeightTransferConfig:
  unrelated: [backend]

WatchdogConfig:
  unrelated: [timeout, check_interval, dump_dir]
