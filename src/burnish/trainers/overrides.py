"""The methods that TRL's trainers call and Burnish's do not. A test keeps them complete against TRL's releases."""

# `Trainer.training_step` calls these for each padded micro-batch. If one is overridden, offline trainers run that way.
PADDED_BATCH_METHODS = (
    *("compute_loss", "compute_loss_context_manager", "autocast_smart_context_manager"),
    *("_prepare_inputs", "_prepare_input", "_prepare_context_parallel_inputs"),
)
# Online trainers take their prompts from a stream, and have no data loader over them.
SAMPLER_METHODS = (
    *("_get_train_sampler", "_get_eval_sampler", "_get_dataloader", "_set_signature_columns_if_needed"),
    *("_remove_unused_columns", "_get_collator_with_removed_columns"),
)

_DATASET = "_prepare_dataset _tokenize _reject_skip_prepare_without_labels"
_REFERENCE = "_compute_loss _compute_loss_liger _precompute_ref_logps compute_ref_log_probs"
_REFERENCE_FREE = (
    "_shift_right build_tokenized_answer concatenated_forward concatenated_inputs generate_from_model get_batch_logps "
    "get_batch_loss_metrics store_metrics tokenize_row"
)
_UNPAIRED = "compute_reference_log_probs forward get_batch_logps null_ref_context"
_GENERATION = (
    "_compute_loss _generate _generate_and_score_completions _generate_single_turn _get_image_inputs _tokenize_prompts"
)
_TOOLS = "_get_last_hidden_state _get_tool_suffix_ids _tool_call_loop"
_GROUPS = "_calculate_rewards _get_per_token_logps_and_entropies _log_completion_extra _log_metric"

_TRL_METHODS = {
    "SFT": _DATASET,
    "Reward": _DATASET,
    "PRM": "tokenize_row",
    "DPO": f"{_DATASET} {_REFERENCE}",
    "KTO": f"{_DATASET} {_REFERENCE} {_UNPAIRED} _compute_kl_logps kto_loss",
    "BCO": f"{_UNPAIRED} _get_chosen_prob _get_prompt_embeddings _get_sample_prompt_embeddings _get_udm_weight "
    "_vectorize_prompt bco_loss generate_from_model_and_ref get_batch_loss_metrics match_underlying_distribution "
    "store_metrics",
    "ORPO": f"{_REFERENCE_FREE} odds_ratio_loss",
    "CPO": f"{_REFERENCE_FREE} cpo_loss",
    "GKD": f"{_DATASET} _maybe_generate generalized_jsd_loss generate_on_policy_outputs",
    "RLOO": f"{_GENERATION} {_GROUPS}",
    "GRPO": f"{_GENERATION} {_GROUPS} {_TOOLS} compute_liger_loss get_gamma_weights get_high_entropy_mask "
    "get_off_policy_mask",
    "PPO": "generate_completions null_ref_context",
    "Online-DPO": "_calculate_rewards_from_functions _enable_gradient_checkpointing _fix_param_name_to_vllm _forward "
    "_generate _generate_vllm _generate_vllm_colocate _generate_vllm_server _move_model_to_vllm "
    "_sync_fsdp1_params_to_vllm _sync_fsdp2_params_to_vllm process_vision_row tokenize_row",
    "Distillation": f"{_GENERATION} {_TOOLS} _build_sequence_batch _compute_liger_loss "
    "_compute_local_sparse_top_1_divergence_loss _compute_prompt_length _compute_server_forward_kl_loss "
    "_compute_server_sparse_top_1_divergence_loss _compute_sparse_top_1_divergence_loss _fill_buffer "
    "_generate_student_completions _generate_with_model _get_completion_lengths _get_liger_zero3_lm_head_gather_ctx "
    "_get_reverse_kl_top_1_tokens _get_teacher_logits _get_teacher_token_logprobs_from_server "
    "_local_teacher_tokenizers_match _raise_if_local_teacher_tokenizer_mismatch _reduce_divergence_loss "
    "_store_completions_in_buffer generalized_jsd_loss",
}


def list_unused_methods(trainer_class: type) -> list[str]:
    """Return the methods whose overrides would have no effect in `trainer_class`, which may be a script's subclass."""
    methods = (vars(base).get("method") for base in trainer_class.__mro__)
    trl_method = next((method for method in methods if method in _TRL_METHODS), None)
    return [*trainer_class.unused_methods, *_TRL_METHODS.get(trl_method or "", "").split()]  # type: ignore[attr-defined]
