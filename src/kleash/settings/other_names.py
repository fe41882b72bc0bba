"""What TRL, transformers, verl, OpenRLHF and LLaMA-Factory call our settings, and why we lack some others."""

from collections.abc import Callable, Collection

from kleash.errors import suggest

# Each key lists our settings in order of preference, since commands differ in which they have.
_OTHER_NAMES = {
    "policy base model": "model model_name model_name_or_path model_path model_id base_model pretrain "
    "sft_model_path actor policy model.path partial_pretrain adapter_name_or_path",
    "reference": "ref ref_model ref_pretrain ref_model_name_or_path reference_model",
    "reward": "reward_model reward_model_path reward_model_name_or_path reward_funcs reward_fn "
    "reward_function reward_pretrain remote_rm_url custom_reward_function.path reward_model.model.path",
    "prompts data": "data prompts dataset dataset_name train_dataset train_file train_files train_data "
    "data_path prompt_data",
    "eval_prompts eval_data": "eval_data eval_prompts eval_dataset val_files validation_file eval_file",
    "out": "output output_dir output_path out_dir save_path save_dir default_local_dir ckpt_path",
    "tokenizer": "processing_class tokenizer_name tokenizer_name_or_path",
    "columns": "input_key output_key prompt_key label_key chosen_key rejected_key dataset_text_field",
    "template_options": "chat_template_kwargs apply_chat_template_kwargs enable_thinking",
    "prompt_format": "apply_chat_template",
    "lr": "learning_rate actor_learning_rate",
    "lr_schedule": "lr_scheduler_type lr_scheduler scheduler warmup_style",
    "warmup_steps": "warmup_ratio lr_warmup_ratio lr_warmup_steps lr_warmup_steps_ratio num_warmup_steps",
    "weight_decay": "l2",
    "steps": "max_steps num_steps total_training_steps total_episodes",
    "steps epochs": "num_train_epochs total_epochs num_episodes",
    "epochs": "num_ppo_epochs ppo_epochs num_iterations max_epochs num_epochs",
    "batch_size": "per_device_train_batch_size train_batch_size rollout_batch_size "
    "gradient_accumulation_steps generation_batch_size",
    "minibatches": "num_mini_batches ppo_mini_batch_size mini_batch_size steps_per_generation",
    "micro_batch_tokens": "micro_batch_size micro_train_batch_size micro_rollout_batch_size "
    "ppo_micro_batch_size_per_gpu ppo_max_token_len_per_gpu per_device_eval_batch_size "
    "local_rollout_forward_batch_size",
    "beta betas": "kl_coef init_kl_coef kl_beta pref_beta dpo_beta",
    "target_kl": "kl_target ppo_target",
    "samples_per_prompt": "num_generations n_samples_per_prompt group_size rollout.n",
    "best_of": "best_of_n",
    "environment": "environment_factory env",
    "max_turns": "max_tool_calling_iterations max_assistant_turns",
    "max_tool_tokens": "max_tool_response_length",
    "advantage": "adv_estimator advantage_estimator",
    "clip": "cliprange clip_range clip_ratio eps_clip epsilon clip_ratio_low",
    "clip_high": "epsilon_high clip_ratio_high eps_clip_low_high",
    "value_clip": "cliprange_value",
    "value_weight": "vf_coef",
    "gae_lambda": "lam lambd",
    "entropy_bonus": "entropy_coeff entropy_coef entropy_loss_coef",
    "unfinished_penalty": "missing_eos_penalty",
    "normalize_reward": "whiten_rewards ppo_score_norm",
    "centring": "center_rewards_coefficient",
    "max_new_tokens": "max_completion_length response_length max_response_length generate_max_len max_tokens",
    "max_length": "max_seq_length max_seq_len max_len cutoff_len",
    "stop": "stop_token stop_strings stop_sequences",
    "lora_rank": "lora_r use_peft peft_config finetuning_type",
    "lora_targets": "target_modules lora_target lora_target_modules",
    "train_adapter": "create_new_adapter is_trainable",
    "system_prompt": "system default_system system_message",
    "sampler": "use_vllm vllm_mode vllm_server_base_url vllm_server_host vllm_server_port",
    "push": "push_to_hub hub_model_id repo_id",
    "quantize": "load_in_4bit quantization_config quantization_bit quantization qlora",
    "export_dtype": "save_dtype",
    "max_grad_norm": "grad_clip max_norm",
    "gradient_checkpointing": "enable_gradient_checkpointing",
    "dtype": "bf16 fp16 torch_dtype mixed_precision",
    "device": "use_cpu no_cuda device_map",
    "parallel": "fsdp deepspeed zero_stage",
    "checkpoint_every": "save_steps save_freq",
    "keep_checkpoints": "save_total_limit max_ckpt_num max_actor_ckpt_to_keep",
    "eval_every": "eval_steps test_freq",
    "trackers": "report_to log_with logger use_wandb use_tensorboard",
}

# For each reason, the settings of other trainers that are left out for it.
_LEFT_OUT = {
    "top_p top_k min_p typical_p repetition_penalty presence_penalty frequency_penalty no_repeat_ngram_size "
    "min_new_tokens num_beams generation_kwargs": (
        "Replies are sampled from the policy's whole distribution. Under any other, the probability ratios "
        "and the KL would be of a policy that did not write them, and an evaluation could hide degenerate "
        "text. For less random replies, lower --temperature"
    ),
    "use_kl_loss kl_loss_coef kl_loss_type use_kl_in_reward use_bias_correction_kl": (
        "The KL penalty is always in the reward, where it has the gradient of the objective. As a loss on "
        "each token, it would miss that token's effect on the KL of later ones. Its weight is --beta"
    ),
    "kl_estimator kl_penalty use_kl_estimator_k3": (
        "In the reward, only the plain log-ratio (k1) gives the gradient of the KL penalty, and the KL that "
        "is logged is exact. The penalty's weight is --beta"
    ),
    "reward_shaping": (
        "In our study, bounded shaping kept no more true gain than the plain reward. For what did, see "
        '"Keeping the gain" in docs/evidence.md'
    ),
    "gamma discount": "A discount would change the objective, by giving a long reply less of its reward",
    "loss_type loss_agg_mode importance_sampling_level delta top_entropy_quantile": (
        "Each command has one loss. In ppo, ratios are for each token, and the loss is the mean over a "
        "minibatch's tokens, as in DAPO. Its clip ranges are --clip and --clip-high"
    ),
    "scale_rewards norm_adv_by_std_in_grpo": (
        "It comes with the advantage estimator: --advantage grpo divides by each group's standard deviation, "
        "and --advantage rloo does not"
    ),
    "mask_truncated_completions overlong_filtering": (
        "With no gradient from replies that hit the length limit, nothing would teach the policy to stop. "
        "What they lose is --unfinished-penalty"
    ),
    "sync_ref_model ref_model_sync_steps ref_model_mixup_alpha": (
        "The reference is frozen, so that KL and the verdict measure the whole change. To move it, start a "
        "new run from this one's model"
    ),
    "lora_dropout dropout disable_dropout": (
        "Dropout is always off, since it would add noise to probability ratios and to the KL"
    ),
    "optim optimizer adam_beta1 adam_beta2 adam_betas adam_epsilon": (
        "The optimizer is always AdamW with betas of 0.9 and 0.95, for which the default learning rates "
        "were chosen. It takes --lr, --lr-schedule, --warmup-steps and --weight-decay"
    ),
    "max_prompt_length prompt_max_len truncation_side": (
        "A prompt is never cut for sampling, since that could remove the question. Pass --skip-bad-rows to "
        "leave out those that are too long"
    ),
    "resume_from_checkpoint resume load_checkpoint": "To resume a run, give the same command again",
    "push_to_hub hub_model_id hub_private_repo": (
        "A model is pushed after you have read its verdict, with kleash export --push"
    ),
    "logging_steps log_completions": "Every step is logged, and replies are kept in the run's folder",
}


def _endings(word: str) -> list[str]:
    """verl's names are dotted paths, of which the end tells the setting."""
    parts = word.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _ours(word: str, known: Collection[str]) -> str | None:
    for name in _endings(word):
        meant = [ours.split() for ours, theirs in _OTHER_NAMES.items() if name in theirs.split()]
        if found := next((one for ours in ([name], *meant) for one in ours if one in known), None):
            return found
    return None


def suggest_setting(word: str, known: Collection[str], spell: Callable[[str], str] = str) -> str:
    """Like `suggest`, for a flag, key or argument. `known` has Python's names, and `spell` the user's."""
    name = word.lstrip("-+").replace("-", "_").lower()
    ours, endings = _ours(name, known), set(_endings(name))
    reasons = (reason for theirs, reason in _LEFT_OUT.items() if not endings.isdisjoint(theirs.split()))
    if ours is None and (reason := next(reasons, None)):
        return f" kleash leaves it out on purpose. {reason}."
    return suggest(spell(ours or name), map(spell, known))
