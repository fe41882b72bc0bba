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
from kleash.forward.attention import AttentionBackend, PackedAttention
from kleash.forward.kv_cache import CachedAttention, Continuation, History, KeyValueCache, Prefill
from kleash.forward.packing import Pack, by_length, micro_batches, pack
from kleash.tokenization.sequences import Query, Tokens


class Decoding(Protocol):
    """Sequences that are being decoded. It returns the [rows, hidden_size] that predict the next tokens."""

    def add(self, prompts: Sequence[Tokens]) -> Tensor:
        """Start a row for each prompt, after the others. Only on the fast path may there be others."""

    def keep(self, rows: Sequence[int]) -> None:
        """Keep only `rows`, in that order."""

    def step(self, tokens: Tensor, positions: Tensor, span: range) -> Tensor:
        """Append a token to each row. `positions` are the rows' lengths before that, and lie in `span`."""

    def close(self) -> None:
        """Give the cache's memory back now, whatever may still refer to it."""


class Backbone(Protocol):
    def hidden(self, queries: Sequence[Query]) -> Tensor:
        """[queried positions, hidden_size], in the order of the queries."""

    def decode(self, rows: int, columns: int) -> Decoding:
        """Room to decode `rows` sequences at a time, of at most `columns` tokens."""


class PackedBackbone:
    """The fast path: no padding. The network's attention must be set to `attention.IMPLEMENTATION`."""

    def __init__(self, network: Any, placement: Placement) -> None:
        self._body = getattr(network, "run_body", network.base_model)  # See `devices.fsdp.shard`.
        self.placement = placement

    def hidden(self, queries: Sequence[Query]) -> Tensor:
        packed = pack([query.tokens for query in queries])
        wanted = [slots[list(query.positions)] for slots, query in zip(packed.slots, queries, strict=True)]
        return self.run_pack(packed, PackedAttention(packed, self.placement), np.concatenate(wanted))

    def decode(self, rows: int, columns: int) -> "CachedDecoding":
        return CachedDecoding(self, KeyValueCache(rows, columns, self.placement))

    def run_pack(self, packed: Pack, backend: PackedAttention, wanted: Any) -> Tensor:
        tokens, positions, wanted = (
            torch.as_tensor(indices, device=self.placement.device)
            for indices in (packed.tokens, packed.positions, wanted)
        )
        return self.run(tokens[None], positions[None], backend)[0].index_select(0, wanted)

    def run(self, tokens: Tensor, positions: Tensor, backend: AttentionBackend) -> Tensor:
        with self.placement.autocast():
            output = self._body(
                input_ids=tokens, position_ids=positions, use_cache=False, attention_backend=backend
            )
        return output[0]


class CachedDecoding:
    """Decoding with our own KV cache. A step changes nothing but the cache, and is safe to repeat."""

    def __init__(self, backbone: PackedBackbone, cache: KeyValueCache) -> None:
        self.cache = cache
        self._backbone = backbone
        self._used = 0

    def add(self, prompts: Sequence[Tokens]) -> Tensor:
        rows: dict[Tokens, list[int]] = {}
        for row, prompt in enumerate(prompts, self._used):
            rows.setdefault(prompt, []).append(row)
        self._used += len(prompts)
        distinct = list(rows)
        last: dict[Tokens, Tensor] = {}
        for group in micro_batches([[p] for p in distinct], self._backbone.placement.micro_batch_tokens):
            batch = [distinct[index] for index in group]
            packed = pack(batch)
            backend = Prefill(packed, [rows[prompt] for prompt in batch], self.cache)
            hidden = self._backbone.run_pack(packed, backend, [slots[-1] for slots in packed.slots])
            last.update(zip(batch, hidden, strict=True))
        return torch.stack([last[prompt] for prompt in prompts])

    def resume(self, prompts: Sequence[Tokens], histories: Sequence[History]) -> Tensor:
        """Like `add`, but only the tokens after each prompt's history are read."""
        new = [prompt[history.length :] for prompt, history in zip(prompts, histories, strict=True)]
        placement, last = self._backbone.placement, []
        count = max(placement.micro_batch_tokens // max(map(len, new)), 1)
        for first in range(0, len(new), count):
            batch = new[first : first + count]
            rows, counts = range(self._used, self._used + len(batch)), list(map(len, batch))
            backend = Continuation(self.cache, rows, histories[first : first + count], counts)
            tokens, ends = (
                torch.as_tensor(indices, device=placement.device)
                for indices in (np.concatenate(batch), np.cumsum(counts) - 1)
            )
            last.append(self._backbone.run(tokens[None], backend.positions[None], backend)[0, ends])
            self._used += len(batch)
        return torch.cat(last)

    def keep(self, rows: Sequence[int]) -> None:
        self.cache.keep(rows)
        self._used = len(rows)

    def step(self, tokens: Tensor, positions: Tensor, span: range) -> Tensor:
        backend = CachedAttention(self.cache, positions, span)
        return self._backbone.run(tokens[:, None], positions[:, None], backend)[:, 0]

    def close(self) -> None:
        self.cache.close()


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

    def decode(self, rows: int, columns: int) -> Decoding:
        return _ModelCacheDecoding(self) if self._use_cache else _UncachedDecoding(self)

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

    def __init__(self, backbone: PaddedBackbone) -> None:
        self._backbone = backbone
        # The argument's name depends on the model and on the version of transformers.
        self._cache_name = next(
            n for n in ("cache", "past_key_values", "cache_params") if n in backbone.arguments
        )

    def add(self, prompts: Sequence[Tokens]) -> Tensor:
        inputs = pad_batch(prompts, self._backbone.placement.device, side="left")
        self._mask, self._cache = inputs["attention_mask"], None
        self._live = torch.arange(len(prompts), device=self._mask.device)
        return self._feed(inputs["input_ids"])

    def keep(self, rows: Sequence[int]) -> None:
        self._live = self._live[list(rows)]

    def step(self, tokens: Tensor, positions: Tensor, span: range) -> Tensor:
        column = self._mask.new_zeros(len(self._mask), 1)
        column[self._live, 0] = tokens
        self._mask = torch.cat([self._mask, torch.ones_like(column)], dim=1)
        return self._feed(column)

    def close(self) -> None:
        self._cache = None

    def _feed(self, tokens: Tensor) -> Tensor:
        inputs = {"input_ids": tokens, "attention_mask": self._mask, self._cache_name: self._cache}
        if "position_ids" in self._backbone.arguments:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        states, output = self._backbone.run(**inputs, use_cache=True)
        self._cache = getattr(output, self._cache_name)
        return states[self._live, -1]


class _UncachedDecoding:
    """The last resort, with no KV cache: each new token takes a forward pass over its whole sequence."""

    def __init__(self, backbone: PaddedBackbone) -> None:
        self._backbone = backbone

    def add(self, prompts: Sequence[Tokens]) -> Tensor:
        self._rows = list(prompts)
        return self._backbone.hidden([Query(row, [len(row) - 1]) for row in self._rows])

    def keep(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in rows]

    def step(self, tokens: Tensor, positions: Tensor, span: range) -> Tensor:
        return self.add([(*row, token) for row, token in zip(self._rows, tokens.tolist(), strict=True)])

    def close(self) -> None:
        self._rows = []
