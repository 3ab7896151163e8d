"""onnxruntime's config keys. They are listed so that a misspelt one is noticed; few have an effect here."""

DEBUG_LAYOUT = "session.debug_layout_transformation"
NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"
SHRINK = "memory.enable_memory_arena_shrinkage"
SAVE_FORMAT = "session.save_model_format"
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
VALUE_LAYOUT = "session.gqa_value_layout"
MOST_INLINED_NODES = "session.function_expansion_node_limit"

_SESSION = """
    allow_released_opsets_only collect_node_memory_stats_to_file compile_only disable_aot_function_inlining
    disable_double_qdq_remover disable_model_compile disable_prepacking disable_qdq_constant_folding disable_quant_qdq
    dynamic_block_base enable_cpu_mem_arena enable_dq_matmulnbits_fusion enable_mem_pattern enable_moe_expert_counting
    enable_moe_expert_statistics enable_profiling enable_quant_qdq_cleanup enable_saved_runtime_optimizations
    execution_mode fail_on_suboptimal_compiled_model force_spinning_stop function_expansion_byte_limit
    graph_optimization_level graph_optimizations_loop_level
    inter_op.allow_spinning inter_op.spin_backoff_max inter_op.spin_duration_us inter_op_num_threads
    intra_op.allow_spinning intra_op.spin_backoff_max intra_op.spin_duration_us intra_op_num_threads
    intra_op_thread_affinities kernel_dispatch_policy layer_assignment_settings load_model_format log_id
    log_severity_level log_verbosity_level max_shape_override
    name_based_layer_assignment node_partition_config_file optimized_model_external_initializers_file_name
    optimized_model_external_initializers_min_size_in_bytes optimized_model_filepath prepack.enable_parallel
    qdq_matmulnbits_accuracy_level qdq_matmulnbits_block_size qdqisint8allowed record_ep_graph_assignment_info
    resource_cuda_partitioning_settings save_external_prepacked_constant_initializers set_denormal_as_zero
    strict_shape_type_inference strict_workspace_verification use_deterministic_compute
    use_device_allocator_for_initializers use_env_allocators use_external_initializer_file_buffers_directly
    use_memory_mapped_ort_model use_ort_model_bytes_directly use_ort_model_bytes_for_initializers
    use_per_session_threads x64quantprecision
"""
_OPTIMIZATION = """
    constant_folding_max_output_size_in_bytes disable_specified_optimizers enable_cast_chain_elimination
    enable_gelu_approximation enable_memory_probe_recompute_config memory_optimizer_config minimal_build_optimizations
"""

SESSION_KEYS = (
    DEBUG_LAYOUT,
    NO_CPU_FALLBACK,
    SAVE_FORMAT,
    WEIGHTS_FOLDER,
    VALUE_LAYOUT,
    MOST_INLINED_NODES,
    *(f"session.{name}" for name in _SESSION.split()),
    *(f"optimization.{name}" for name in _OPTIMIZATION.split()),
)
RUN_KEYS = ("disable_synchronize_execution_providers", "gpu_graph_id", SHRINK)
