"""Tiny random checkpoints of the popular architectures, each in the class that its makers publish."""

from dataclasses import dataclass, field
from typing import Any

import tiny
import torch
import transformers

# A config takes each of these that it has a field for.
_SMALL = {
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "embed_dim", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["out_hidden_size", "vision_output_dim", "projector_input_dim"], 32),
    **dict.fromkeys(["projector_output_dim", "output_proj_dims"], 32),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_dim", "d_ff"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "shared_intermediate_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "num_layers", "depth", "num_global_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "n_head", "num_heads", "attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["n_group", "topk_group", "n_groups", "first_k_dense_replace"], 1),
    **dict.fromkeys(["head_dim", "global_head_dim", "v_head_dim", "qk_rope_head_dim", "qk_nope_head_dim"], 8),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "laurel_rank", "hidden_size_per_layer_input"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_head", "mamba_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["state_size", "ssm_state_size", "mamba_d_state", "chunk_size", "mamba_chunk_size"], 4),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads"], 8),
    **dict.fromkeys(["max_position_embeddings", "original_max_position_embeddings", "n_positions"], 128),
    "mamba_d_ssm": 64,
    "image_size": 16,
    "patch_size": 4,
    "initializer_range": 0.1,
}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
_LATENT = {"num_key_value_heads": 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_LLAMA4 = {"no_rope_layers": [1, 0], "attention_chunk_size": 16}
_BART = {
    f"{half}coder_{size}": 2 for half in ("en", "de") for size in ("layers", "attention_heads", "ffn_dim")
}
_GEMMA3N = {**_WINDOW, "num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95, 0.0]}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    text: dict[str, Any] = field(default_factory=dict)
    """Settings of the text model."""
    parts: dict[str, dict[str, Any]] | None = None
    """For a multimodal checkpoint, settings of its other configs."""


def _seeing(model_type, text=None, **vision):
    return Architecture(model_type, text or {}, {"vision_config": vision})


ARCHITECTURES = {
    "BART": Architecture("bart", _BART),
    "Bloom": Architecture("bloom"),
    "Command R": Architecture("cohere"),
    "Command A": Architecture("cohere2", _WINDOW),
    "DeepSeek V2": Architecture("deepseek_v2", _LATENT),
    "DeepSeek V3": Architecture("deepseek_v3", _LATENT),
    "Falcon": Architecture("falcon"),
    "Falcon-H1": Architecture("falcon_h1", {"lm_head_multiplier": 0.5}),
    "Falcon Mamba": Architecture("falcon_mamba"),
    "Gemma": Architecture("gemma"),
    "Gemma 2": Architecture("gemma2", _WINDOW),
    "Gemma 3 (text)": Architecture("gemma3_text", _WINDOW),
    "Gemma 3": _seeing("gemma3", _WINDOW),
    "Gemma 3n (text)": Architecture("gemma3n_text", _GEMMA3N),
    "Gemma 4": _seeing("gemma4", _WINDOW),
    "GLM-4": Architecture("glm4"),
    "GLM-4.5": Architecture("glm4_moe"),
    "GPT-2": Architecture("gpt2"),
    "GPT-NeoX": Architecture("gpt_neox"),
    "gpt-oss": Architecture("gpt_oss", _WINDOW),
    "Granite 3": Architecture("granite", {"logits_scaling": 3.0}),
    "Granite 3 MoE": Architecture("granitemoe"),
    "Granite 4": Architecture("granitemoehybrid", {"layer_types": ["mamba", "attention"]}),
    "Jamba": Architecture("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    "LFM2": Architecture("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "Llama": Architecture("llama"),
    "Llama 3.2 Vision": _seeing(
        "mllama", {"cross_attention_layers": [1]}, intermediate_layers_indices=[0], vision_output_dim=64
    ),
    "Llama 4 (text)": Architecture("llama4_text", _LLAMA4),
    "Llama 4": _seeing("llama4", _LLAMA4),
    "LLaVA": _seeing("llava"),
    "Mamba": Architecture("mamba"),
    "Mamba 2": Architecture("mamba2", {"num_heads": 8}),
    "Mistral": Architecture("mistral", {"sliding_window": 5}),
    "Mistral 3": _seeing("mistral3"),
    "Mixtral": Architecture("mixtral"),
    "Nemotron-H": Architecture("nemotron_h", {"layers_block_type": ["mamba", "moe", "attention", "mlp"]}),
    "OLMo 2": Architecture("olmo2"),
    "OLMo 3": Architecture("olmo3", _WINDOW),
    "OLMoE": Architecture("olmoe"),
    "OPT": Architecture("opt"),
    "Phi-2": Architecture("phi"),
    "Phi-3": Architecture("phi3"),
    "Phi-3.5 MoE": Architecture("phimoe"),
    "Qwen2": Architecture("qwen2"),
    "Qwen2 MoE": Architecture("qwen2_moe"),
    "Qwen2-VL": _seeing("qwen2_vl", _MROPE),
    "Qwen2.5-VL": _seeing("qwen2_5_vl", _MROPE),
    "Qwen3": Architecture("qwen3"),
    "Qwen3 MoE": Architecture("qwen3_moe"),
    "Qwen3-Next": Architecture("qwen3_next", _LINEAR),
    "Qwen3-VL": _seeing("qwen3_vl", _MROPE, deepstack_visual_indexes=[0]),
    "Qwen3-VL MoE": _seeing("qwen3_vl_moe", _MROPE, deepstack_visual_indexes=[0]),
    "Qwen3.5": _seeing("qwen3_5", _LINEAR),
    "Qwen3.5 MoE": _seeing("qwen3_5_moe", _LINEAR),
    "SmolLM3": Architecture("smollm3"),
    "SmolVLM": _seeing("smolvlm"),
    "StarCoder2": Architecture("starcoder2"),
    "T5": Architecture("t5", {"d_kv": 8}),
}


def _small(config, tokenizer=None):
    """The settings that shrink a default config. Given a tokenizer, they also fit it to that."""
    small = dict(_SMALL)
    if tokenizer is not None:
        small |= dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], len(tokenizer))
        small |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": 1, "bos_token_id": 2}
    fields = config.to_dict()
    return {"model_type": config.model_type} | {key: value for key, value in small.items() if key in fields}


def build(name, tokenizer=None, **settings):
    """A (model, tokenizer) pair."""
    architecture, tokenizer = ARCHITECTURES[name], tokenizer or tiny.text_tokenizer()
    default = transformers.AutoConfig.for_model(architecture.model_type)
    text = default if architecture.parts is None else default.text_config
    options = _small(text, tokenizer) | architecture.text | settings
    auto_class = transformers.AutoModelForCausalLM
    if architecture.parts is not None:
        auto_class, options = transformers.AutoModelForImageTextToText, {"text_config": options}
        for part, own in architecture.parts.items():
            options[part] = _small(getattr(default, part) or default.sub_configs[part]()) | own
    elif default.is_encoder_decoder:
        auto_class = transformers.AutoModelForSeq2SeqLM
    options.pop("model_type", None)
    torch.manual_seed(0)
    network = auto_class.from_config(type(default)(**options)).eval()
    for weight in network.parameters():
        if not weight.any():  # A gate that starts closed would hide the layers behind it.
            weight.data.normal_(std=0.1)
    return network, tokenizer


def save(name, folder, tokenizer=None, **settings):
    tiny.save(build(name, tokenizer, **settings), folder)
    if ARCHITECTURES[name].parts is not None:
        (folder / "preprocessor_config.json").write_text('{"size": 16}', encoding="utf-8")
    return folder
