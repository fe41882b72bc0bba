"""The defaults that a `ppo` run fitted to its model and its data, each with the reason for its value."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from kleash.rollouts.trajectory import Trajectory
from kleash.settings.ppo import PPOSettings
from kleash.terminal import note
from kleash.tokenization.prompts import DEFAULT_MAX_NEW_TOKENS, EncodedPrompt

# In tokens. At this length, the default target allows each token under half of what it does at the usual cap.
_LONG_REPLY = 150


def resolve_target_kl(settings: PPOSettings, reference_replies: Sequence[Trajectory]) -> float | None:
    """A target per token uses the reference's length. With the policy's, padding would raise the target."""
    length = fmean(len(one.tokens) for one in reference_replies)
    target = settings.effective_target_kl
    if settings.target_kl_per_token is not None:
        target = settings.target_kl_per_token * length
        note(f"The reference's replies average {length:.0f} tokens, so the target KL is {target:.3g} nats.")
    elif target is not None and settings.target_kl is None and length >= _LONG_REPLY:
        note(
            f"The reference's replies average {length:.0f} tokens, so the default target KL of {target:g} "
            f"allows {target / length:.2g} nats a token. If the reward asks for a change throughout a reply, "
            "pass --target-kl-per-token 0.1."
        )
    return target


def adapted_defaults(
    settings: PPOSettings, resolved: Mapping[str, Any], prompts: Sequence[EncodedPrompt]
) -> dict[str, str]:
    """Each key is a flag with its value. Settings that were given are left out."""
    found, rank, penalty = {}, resolved["lora_rank"], resolved["unfinished_penalty"]
    if settings.lora_rank is None and not settings.train_adapter:
        found[f"--lora-rank {rank}"] = _reason_for_rank(settings, rank)
    if settings.lr is None:
        method = "LoRA" if rank else "full fine-tuning"
        found[f"--lr {resolved['lr']:g}"] = f"it is scaled to the model's hidden size, for {method}"
    caps = [one.max_new_tokens for one in prompts if one.max_new_tokens < DEFAULT_MAX_NEW_TOKENS]
    if settings.max_new_tokens is None and caps:
        found[f"--max-new-tokens {min(caps)}"] = (
            f"{len(caps)} of {len(prompts)} prompts leave less than the usual {DEFAULT_MAX_NEW_TOKENS} "
            "tokens of the context free, and this is the shortest of their limits"
        )
    if settings.unfinished_penalty is None:
        found[f"--unfinished-penalty {penalty:g}"] = (
            "at least half of the reference's replies end within the length limit"
            if penalty
            else "most of the reference's replies hit the length limit, so a penalty would reward silence"
        )
    return found


def _reason_for_rank(settings: PPOSettings, rank: int) -> str:
    if not rank:
        return "the model is small, so every parameter is trained"
    if settings.lora_alpha or settings.lora_targets:
        return "another LoRA setting was given, so LoRA adapters are trained"
    return f"the model is {'quantized' if settings.quantize else 'large'}, so LoRA adapters are trained"
