"""Check the fast path against a model's own forward, and choose a slower one where they differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kleash.devices.placement import Placement
from kleash.errors import InputError, brief
from kleash.forward import attention
from kleash.forward.backbone import Backbone, PackedBackbone, PaddedBackbone
from kleash.forward.lm_head import fast_logits, model_logits
from kleash.forward.packing import pack
from kleash.terminal import warn
from kleash.tokenization.sequences import Query, Tokens


@dataclass(frozen=True)
class ForwardMode:
    """Which fast paths give the right results for a model. It holds for every copy of that model."""

    packed: bool
    cached: bool
    fast_head: bool
    cache_bytes: int = 0
    """What one token takes in the fast path's KV cache."""

    def backbone(self, network: Any, placement: Placement) -> Backbone:
        return (
            PackedBackbone(network, placement)
            if self.packed
            else PaddedBackbone(network, placement, self.cached)
        )


def self_check_sequences(vocabulary: int, context: int) -> list[Tokens]:
    """Three random test sequences of different lengths. Two of them share a prefix."""
    generator = torch.Generator().manual_seed(0)
    longest = min(12, context)
    a, b, c = (tuple(row) for row in torch.randint(vocabulary, (3, longest), generator=generator).tolist())
    return [a[: max(longest // 3, 3)], b, (b[: longest // 2] + c)[: max(longest - 2, 3)]]


def relative_difference(expected: Tensor, found: Tensor) -> float:
    """The largest distance between two rows, as a share of the mean length of an expected row."""
    return ((found.float() - expected).norm(dim=-1) / expected.norm(dim=-1).mean()).max().item()


def find_mismatch(expected: Tensor, attempt: Callable[[], Tensor], placement: Placement) -> str | None:
    """None if the attempt gives the expected rows up to rounding, and otherwise what went wrong."""
    try:
        error = relative_difference(expected, attempt())
    except Exception as failure:  # An unknown architecture can fail in any way.
        return brief(failure)
    return None if error < (2e-4 if placement.is_float32 else 0.1) else f"relative difference {error:.2g}"


def try_packing(
    network: Any, placement: Placement, compare: Callable[[PackedBackbone], str | None]
) -> str | None:
    """Switch the network to packed attention if `compare` finds no mismatch. Otherwise return the reason."""
    config = network.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if unknown := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(unknown))} layers"
    attention.register()
    original = network.config._attn_implementation
    network.set_attn_implementation(attention.IMPLEMENTATION)
    backbone = PackedBackbone(network, placement)
    mismatch = compare(backbone)
    # A window can be far longer than the trial sequences, so agreement on those says nothing about it.
    if mismatch is None and getattr(config, "sliding_window", None) and kinds != {"full_attention"}:
        one_token = pack([(0,)])
        backend = attention.PackedAttention(one_token, placement)
        backbone.run_pack(one_token, backend, [0])
        mismatch = None if any(backend.windows_seen) else "its attention is not told of its sliding window"
    if mismatch is not None:
        network.set_attn_implementation(original)
    else:
        network.base_model.warn_if_padding_and_no_attention_mask = _skip_padding_check
    return mismatch


def _skip_padding_check(*_: Any) -> None:
    """A pack has no padding. GPT-2 would look for some in every pass, which makes the host wait."""


@torch.no_grad()
def choose_forward_mode(
    network: Any, name: str, sequences: Sequence[Tokens], placement: Placement
) -> ForwardMode:
    queries = [Query(tokens, range(len(tokens))) for tokens in sequences]
    plain = PaddedBackbone(network, placement, use_cache=True)
    try:
        alone = [plain.hidden([query]).float() for query in queries]
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # An unknown architecture can fail in any way.
        cure = "Give a language model that runs on text alone"
        raise InputError(
            f"{name} fails in its own forward pass on text ({brief(error)}). "
            f"{cure}{'' if placement.is_float32 else ', or try --dtype float32'}."
        ) from error
    expected = torch.cat(alone)
    last_two = torch.stack([alone[2][-2], alone[1][-2], alone[2][-1], alone[1][-1]])
    span = range(max(map(len, sequences)))

    def decoded(backbone: Backbone) -> Tensor:
        decoding = backbone.decode(len(sequences), span.stop)
        decoding.add([tokens[:-2] for tokens in sequences])
        decoding.keep([2, 1])
        steps = [[(sequences[row][-n], len(sequences[row]) - n) for row in (2, 1)] for n in (2, 1)]
        inputs = torch.tensor(steps, device=placement.device)
        return torch.cat([decoding.step(step[:, 0], step[:, 1], span) for step in inputs])

    def forward_mismatch(backbone: Backbone) -> str | None:
        return find_mismatch(expected, lambda: backbone.hidden(queries), placement)

    def decoding_mismatch(backbone: Backbone) -> str | None:
        return find_mismatch(last_two, lambda: decoded(backbone), placement)

    if find_mismatch(alone[1][:2], lambda: plain.hidden([Query(sequences[1][:2], [0, 1])]), placement):
        raise InputError(
            f"{name} is not causal: its tokens see later ones. Give a decoder-only language model."
        )
    with placement.autocast():
        # Scale the states up, so that a logit soft-cap that would only matter after training shows now.
        scaled_up = 30 * alone[0]
        head_mismatch = find_mismatch(
            model_logits(network, scaled_up), lambda: fast_logits(network, scaled_up), placement
        )
    mismatch = head_mismatch or try_packing(
        network, placement, lambda packed: forward_mismatch(packed) or decoding_mismatch(packed)
    )
    if mismatch is None:
        one_token = PackedBackbone(network, placement).decode(1, 1)
        one_token.add([(0,)])
        return ForwardMode(True, cached=True, fast_head=True, cache_bytes=one_token.cache.bytes_per_token)
    cached = decoding_mismatch(plain) is None
    warn(
        f"The fast path does not match {name}'s own forward ({mismatch}). Falling back to that forward"
        f"{'' if cached else ', with no cache'}: the results are right, but slower."
    )
    return ForwardMode(packed=False, cached=cached, fast_head=head_mismatch is None)
