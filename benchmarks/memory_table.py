"""The table in docs/performance.md: what the estimator gives for `kleash ppo` on GPUs. Nothing is run."""

from dataclasses import replace

import torch

from benchmarks.gpu.shapes import config_of
from kleash.devices.placement import Placement, TokenBudget
from kleash.models.memory import ModelSize, Workload, estimate

_MODELS = {"0.5B (Qwen2.5)": "0.5B", "8B (Llama 3.1)": "8B", "32B (Qwen2.5)": "32B"}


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
    for name, size in _MODELS.items():
        shape = ModelSize.of(config_of(size))
        for trained, rank in (("LoRA 16", 16), ("Full fine-tuning", 0)):
            workload = Workload(1, 1, rank, samples=True)
            cells = (
                f"{estimate(shape, workload, one, n).total / 1e9:.0f}" if rank or not one.quantized else ""
                for one, n in layouts.values()
            )
            print(f"| {name} | {trained} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
