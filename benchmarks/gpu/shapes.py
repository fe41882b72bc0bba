"""Random models with the shapes of published ones.

`python -m benchmarks.gpu.shapes FOLDER NAME...` saves them.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.gpu.jobs import words

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
# The architecture, whether the output layer is tied to the embeddings, and the sizes above.
SHAPES = {
    "0.5B": ("qwen2", True, 24, 896, 4864, 14, 2, 151_936),  # Qwen2.5
    "1.5B": ("qwen2", True, 28, 1536, 8960, 12, 2, 151_936),  # Qwen2.5
    "8B": ("llama", False, 32, 4096, 14_336, 32, 8, 128_256),  # Llama 3.1
    "32B": ("qwen2", False, 64, 5120, 27_648, 40, 8, 152_064),  # Qwen2.5
    "tiny": ("qwen2", True, 2, 128, 256, 2, 1, 1024),
}

_SHARD_BYTES = 2**31

# Drawing 8 billion numbers takes minutes, so weights are cut from one cycle of this many. It is a prime, so
# that no two rows of a matrix are equal.
_POOL = 2**19 - 1


def config_of(name: str) -> Any:
    architecture, is_tied, *sizes = SHAPES[name]
    return transformers.AutoConfig.for_model(
        architecture,
        **dict(zip(_SIZES, sizes, strict=True)),
        tie_word_embeddings=is_tied,
        max_position_embeddings=4096,
        bos_token_id=None,
        eos_token_id=0,
        dtype="bfloat16",
    )


def tokenizer_of(vocabulary: int) -> Any:
    """Byte-level BPE, the only kind that a Qwen2 folder can have. Each of `words` is one token."""
    end, letters = "<|endoftext|>", sorted(pre_tokenizers.ByteLevel.alphabet())
    merged = [word.replace(" ", "Ġ") for word in words(vocabulary - 1 - len(letters))]
    ids = {token: index for index, token in enumerate([end, *letters, *merged])}
    backend = Tokenizer(models.BPE(ids, [(token[:-1], token[-1]) for token in merged]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end)


def save(name: str, folder: Path) -> None:
    """In bf16, one shard at a time."""
    config = config_of(name)
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(network).__name__]
    config.save_pretrained(folder)
    tokenizer_of(config.vocab_size).save_pretrained(folder)

    shards: list[dict[str, torch.Size]] = [{}]
    for key, weight in network.named_parameters():
        if 2 * sum(shape.numel() for shape in shards[-1].values()) > _SHARD_BYTES:
            shards.append({})
        shards[-1][key] = weight.shape
    files = {}
    torch.manual_seed(0)
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        weights = {key: _random(key, shape, config.initializer_range) for key, shape in shapes.items()}
        save_file(weights, folder / file, metadata={"format": "pt"})
        files.update(dict.fromkeys(shapes, file))
    index = {"metadata": {"total_size": 2 * network.num_parameters()}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")


def _random(key: str, shape: torch.Size, std: float) -> torch.Tensor:
    if len(shape) == 1:
        return torch.full(shape, float("norm" in key), dtype=torch.bfloat16)
    pool = (std * torch.randn(_POOL)).bfloat16()
    return pool.repeat(shape.numel() // _POOL + 1)[: shape.numel()].view(shape)


if __name__ == "__main__":
    for shape_name in sys.argv[2:]:
        partial = Path(sys.argv[1], f"{shape_name}.partial")
        save(shape_name, partial)
        partial.rename(partial.with_name(shape_name))
