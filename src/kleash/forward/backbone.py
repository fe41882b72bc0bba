"""The backbone: token ids in, final hidden states out. There is a packed fast path, and a padded fallback."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from kleash.devices.placement import Placement
from kleash.forward.attention import KeyValueCache, PackedAttention, Prefill
from kleash.forward.packing import Pack, by_length, micro_batches, pack
from kleash.tokenization.sequences import Query, Tokens


class Decoding(Protocol):
    """A batch of sequences that is being decoded, one token at a time."""

    hidden: Tensor
    """[rows, hidden_size]: the state that predicts each row's next token."""

    def advance(self, rows: Sequence[int], tokens: Tensor) -> None:
        """Keep only `rows`, in that order, and append one of `tokens` to each."""


class Backbone(Protocol):
    def hidden(self, queries: Sequence[Query]) -> Tensor:
        """[queried positions, hidden_size], in the order of the queries."""

    def decode(self, prompts: Sequence[Tokens], new_tokens: int) -> Decoding: ...


class PackedBackbone:
    """The fast path: no padding. The network's attention must be set to `attention.IMPLEMENTATION`."""

    def __init__(self, network: Any, placement: Placement) -> None:
        self._body = getattr(network, "run_body", network.base_model)  # See `devices.fsdp.shard`.
        self.placement = placement

    def hidden(self, queries: Sequence[Query]) -> Tensor:
        packed = pack([query.tokens for query in queries])
        wanted = [slots[list(query.positions)] for slots, query in zip(packed.slots, queries, strict=True)]
        return self.run_pack(packed, PackedAttention(packed, self.placement.device), np.concatenate(wanted))

    def decode(self, prompts: Sequence[Tokens], new_tokens: int) -> Decoding:
        return _CachedDecoding(self, prompts, new_tokens)

    def run_pack(self, packed: Pack, backend: PackedAttention, wanted: Any) -> Tensor:
        tokens, positions, wanted = (
            torch.as_tensor(indices, device=self.placement.device)
            for indices in (packed.tokens, packed.positions, wanted)
        )
        return self.run(tokens[None], positions[None], backend)[0].index_select(0, wanted)

    def run(self, tokens: Tensor, positions: Tensor, backend: PackedAttention | KeyValueCache) -> Tensor:
        with self.placement.autocast():
            output = self._body(
                input_ids=tokens, position_ids=positions, use_cache=False, attention_backend=backend
            )
        return output[0]


class _CachedDecoding:
    def __init__(self, backbone: PackedBackbone, prompts: Sequence[Tokens], new_tokens: int) -> None:
        device = backbone.placement.device
        self._backbone = backbone
        self._cache = KeyValueCache([len(prompt) for prompt in prompts], new_tokens, backbone.placement)
        last: dict[int, Tensor] = {}
        for rows in micro_batches([[prompt] for prompt in prompts], backbone.placement.micro_batch_tokens):
            packed = pack([prompts[row] for row in rows])
            backend = Prefill(packed, rows, self._cache, device)
            last.update(
                zip(rows, backbone.run_pack(packed, backend, [s[-1] for s in packed.slots]), strict=True)
            )
        self.hidden = torch.stack([last[row] for row in range(len(prompts))])

    def advance(self, rows: Sequence[int], tokens: Tensor) -> None:
        if list(rows) != list(range(len(self.hidden))):
            self._cache.keep(rows)
        positions = self._cache.next_positions()
        self.hidden = self._backbone.run(tokens[:, None], positions[:, None], self._cache)[:, 0]


def padded_groups(
    sequences: Sequence[Tokens], placement: Placement, max_padding: float = 0.25
) -> list[list[int]]:
    """Group the sequences into padded batches. Under FSDP there is one, so that ranks stay in step."""
    return list(
        by_length([len(tokens) for tokens in sequences], math.inf if placement.sharded else max_padding)
    )


def pad_batch(
    sequences: Sequence[Tokens], device: torch.device, pad: int = 0, side: str = "right"
) -> dict[str, Tensor]:
    """A padded batch of token ids, with its attention mask."""
    rows = [torch.tensor(sequence) for sequence in sequences]
    ids = pad_sequence(rows, batch_first=True, padding_value=pad, padding_side=side)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


class PaddedBackbone:
    """The fallback: the model's own forward on padded rows, for any causal language model."""

    def __init__(self, network: Any, placement: Placement, use_cache: bool) -> None:
        self._network = network
        self._use_cache = use_cache
        self.placement = placement
        self.arguments = inspect.signature(network.forward).parameters

    def hidden(self, queries: Sequence[Query]) -> Tensor:
        wanted: dict[int, Tensor] = {}
        for group in padded_groups([query.tokens for query in queries], self.placement):
            rows = pad_batch([queries[index].tokens for index in group], self.placement.device)
            states, _ = self.run(**rows, use_cache=False)
            wanted.update((i, row[list(queries[i].positions)]) for i, row in zip(group, states, strict=True))
        return torch.cat([wanted[index] for index in range(len(queries))])

    def decode(self, prompts: Sequence[Tokens], new_tokens: int) -> Decoding:
        return _ModelCacheDecoding(self, prompts) if self._use_cache else _UncachedDecoding(self, prompts)

    def run(self, **inputs: Any) -> tuple[Tensor, Any]:
        """The LM head's input, and the model's output. To save memory, the head gets only one position."""
        captured: list[Tensor] = []

        def capture(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            captured.append(args[0])
            return args[0][:, -1:]

        with (
            self._network.get_output_embeddings().register_forward_pre_hook(capture),
            self.placement.autocast(),
        ):
            output = self._network(**inputs)
        return captured[0], output


class _ModelCacheDecoding:
    """Decoding with the model's own KV cache. Its rows cannot always be dropped, so finished rows stay in."""

    def __init__(self, backbone: PaddedBackbone, prompts: Sequence[Tokens]) -> None:
        inputs = pad_batch(prompts, backbone.placement.device, side="left")
        self._backbone = backbone
        self._mask = inputs["attention_mask"]
        self._live = list(range(len(prompts)))
        # The argument's name depends on the model and on the version of transformers.
        self._cache_name = next(
            n for n in ("cache", "past_key_values", "cache_params") if n in backbone.arguments
        )
        self._cache = None
        self._feed(inputs["input_ids"])

    def advance(self, rows: Sequence[int], tokens: Tensor) -> None:
        self._live = [self._live[row] for row in rows]
        column = self._mask.new_zeros(len(self._mask), 1)
        column[self._live, 0] = tokens
        self._mask = torch.cat([self._mask, torch.ones_like(column)], dim=1)
        self._feed(column)

    def _feed(self, tokens: Tensor) -> None:
        inputs = {"input_ids": tokens, "attention_mask": self._mask, self._cache_name: self._cache}
        if "position_ids" in self._backbone.arguments:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        states, output = self._backbone.run(**inputs, use_cache=True)
        self._cache = getattr(output, self._cache_name)
        self.hidden = states[self._live, -1]


class _UncachedDecoding:
    """The last resort, with no KV cache: each new token takes a forward pass over its whole sequence."""

    def __init__(self, backbone: PaddedBackbone, prompts: Sequence[Tokens]) -> None:
        self._backbone = backbone
        self._read(list(prompts))

    def advance(self, rows: Sequence[int], tokens: Tensor) -> None:
        self._read([(*self._rows[row], token) for row, token in zip(rows, tokens.tolist(), strict=True)])

    def _read(self, rows: list[Tokens]) -> None:
        self._rows = rows
        self.hidden = self._backbone.hidden([Query(row, [len(row) - 1]) for row in rows])
