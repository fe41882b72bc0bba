"""What TRL, transformers, verl, OpenRLHF and LLaMA-Factory call our settings, for "Did you mean"."""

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
    "steps": "max_steps num_steps total_training_steps total_episodes",
    "steps epochs": "num_train_epochs total_epochs num_episodes",
    "epochs": "num_ppo_epochs ppo_epochs num_iterations max_epochs num_epochs",
    "batch_size": "per_device_train_batch_size train_batch_size rollout_batch_size "
    "gradient_accumulation_steps",
    "minibatches": "num_mini_batches ppo_mini_batch_size mini_batch_size",
    "micro_batch_tokens": "micro_batch_size micro_train_batch_size micro_rollout_batch_size "
    "ppo_micro_batch_size_per_gpu ppo_max_token_len_per_gpu per_device_eval_batch_size "
    "local_rollout_forward_batch_size",
    "beta betas": "kl_coef init_kl_coef kl_loss_coef kl_beta pref_beta dpo_beta",
    "target_kl": "kl_target ppo_target",
    "samples_per_prompt": "num_generations n_samples_per_prompt group_size rollout.n",
    "best_of": "best_of_n",
    "advantage": "adv_estimator advantage_estimator",
    "clip": "cliprange clip_range clip_ratio eps_clip epsilon",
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


def _ours(word: str, known: Collection[str]) -> str | None:
    """verl's names are dotted paths, of which the end tells the setting."""
    parts = word.split(".")
    for name in (".".join(parts[start:]) for start in range(len(parts))):
        meant = [ours.split() for ours, theirs in _OTHER_NAMES.items() if name in theirs.split()]
        if found := next((one for ours in ([name], *meant) for one in ours if one in known), None):
            return found
    return None


def suggest_setting(word: str, known: Collection[str], spell: Callable[[str], str] = str) -> str:
    """Like `suggest`, for a flag, key or argument. `known` has Python's names, and `spell` the user's."""
    name = word.lstrip("-+").replace("-", "_").lower()
    return suggest(spell(_ours(name, known) or name), map(spell, known))
