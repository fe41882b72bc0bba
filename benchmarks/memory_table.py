"""The table in docs/performance.md: what the estimator gives for `kleash ppo` on GPUs. Nothing is run."""

from dataclasses import replace

import torch
from transformers import LlamaConfig, Qwen2Config

from kleash.devices.placement import Placement, TokenBudget
from kleash.models.memory import ModelSize, Workload, estimate

# Layers, width, inner width, heads, key heads, vocabulary.
_MODELS = {
    "0.5B (Qwen2.5)": (Qwen2Config, 24, 896, 4864, 14, 2, 151_936),
    "8B (Llama 3.1)": (LlamaConfig, 32, 4096, 14_336, 32, 8, 128_256),
    "32B (Qwen2.5)": (Qwen2Config, 64, 5120, 27_648, 40, 8, 152_064),
}
_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def main() -> None:
    whole = Placement(torch.device("cuda"), torch.bfloat16, TokenBudget(4096))
    saving = replace(whole, checkpointing=True)
    layouts = {
        "Unsharded": (whole, 1),
        "With gradient checkpointing": (saving, 1),
        "And a 4-bit base": (replace(saving, quantized=True), 1),
        **{f"{count} shards": (replace(saving, sharded=True), count) for count in (2, 8, 32)},
    }
    print("| Model | Training |", " | ".join(layouts), "|")
    print("|---" * (2 + len(layouts)) + "|")
    for name, (kind, *sizes) in _MODELS.items():
        config = kind(**dict(zip(_SIZES, sizes, strict=True)), dtype="bfloat16")
        config.tie_word_embeddings = name.startswith("0.5B")
        shape = ModelSize.of(config)
        for trained, rank in (("LoRA 16", 16), ("Full fine-tuning", 0)):
            workload = Workload(1, 1, rank, samples=True)
            cells = (
                f"{estimate(shape, workload, one, n).total / 1e9:.0f}" if rank or not one.quantized else ""
                for one, n in layouts.values()
            )
            print(f"| {name} | {trained} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
