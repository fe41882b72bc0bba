"""A TRL trainer's own rewards, called on kleash's replies exactly as the trainer calls them on its own."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from kleash.data.records import Prompt, Reply
from kleash.errors import InputError
from kleash.models.networks import unwrapped
from kleash.models.weights import fingerprint
from kleash.scoring.calling import Call, TRLCaller
from kleash.scoring.formats import Formatting
from kleash.scoring.functions import FunctionScorer
from kleash.scoring.reward import Reward
from kleash.scoring.scorer import ScoringContext
from kleash.tokenization.chat import ChatTokenizer


def trainer_reward(trainer: Any, weights: Sequence[float], policy: ChatTokenizer, trial: Prompt) -> Reward:
    """`weights`, if there are any, replace the trainer's. `trial` must have the columns that they take."""
    functions = trainer.reward_funcs
    weights = weights or trainer_weights(trainer)
    if len(weights) != len(functions):
        raise InputError(
            f"--reward-weights has {len(weights)} for the trainer's {len(functions)} rewards. "
            "Give one for each."
        )
    tokenizers = getattr(trainer, "reward_processing_classes", None) or [None] * len(functions)
    names = getattr(trainer, "reward_func_names", None) or [None] * len(functions)
    scorers = [
        _TrainersScorer(trainer, *parts, policy) for parts in zip(functions, names, tokenizers, strict=True)
    ]
    for scorer in scorers:
        scorer.require_columns(trial)
    return Reward(scorers, weights, nan_abstains=True)


def trainer_weights(trainer: Any) -> list[float]:
    weights = getattr(trainer, "reward_weights", None)
    return [1.0] * len(trainer.reward_funcs) if weights is None else list(map(float, weights))


class _TrainersCaller(TRLCaller):
    def __init__(self, function: Callable[..., Any], name: str, trainer: Any, policy: ChatTokenizer) -> None:
        super().__init__(function, name, always_messages=False)
        self._trainer, self._policy = trainer, policy

    def _call(self, offered: Mapping[str, Any]) -> Call:
        return super()._call({**offered, "trainer_state": self._trainer.state})

    def _texts(self, reply: Reply) -> tuple[Any, Any]:
        """TRL decodes a reply apart from its prompt, and without any special token."""
        tokenizer, ids = self._policy.pretrained, list(reply.token_ids or ())
        text = tokenizer.decode(ids, skip_special_tokens=True)
        if not self.gets_messages(reply):
            return reply.prompt.text, text
        message = {"role": "assistant", "content": text}
        if getattr(tokenizer, "response_template", None) is not None:
            with suppress(ValueError, TypeError):  # A malformed reply is plain text.
                parsed = tokenizer.parse_response(ids, prefix=list(self._policy.prompt(reply.prompt)))
                message = {
                    **parsed,
                    "content": (parsed.get("content") or "").removesuffix(tokenizer.eos_token),
                }
        return reply.prompt.plain, [message]


class _TrainersScorer(FunctionScorer):
    def __init__(
        self, trainer: Any, reward: Any, name: str | None, tokenizer: Any, policy: ChatTokenizer
    ) -> None:
        is_model = isinstance(reward, nn.Module)
        function = _RewardModel(trainer, reward, tokenizer).score if is_model else reward
        caller = _TrainersCaller(function, name or "The trainer's reward", trainer, policy)
        # The reward model's fingerprint is that of its weights, so the function's is not worth taking.
        super().__init__(_RewardModel.score if is_model else reward, Formatting("--reward"), caller)
        self.name, self._trainer = name or self.name, trainer
        if is_model:
            weights = fingerprint(unwrapped(reward, "The trainer's reward"))
            self.identity = self.version = self.fingerprint = f"classifier {weights} 0"

    def require_columns(self, prompt: Prompt) -> None:
        self._caller.calls([Reply(prompt, "")], ScoringContext())

    def _wait_for(self, awaitables: Sequence[Any]) -> list[Any]:
        """On the trainer's event loop, to which the function's async clients are bound."""
        if (loop := getattr(self._trainer, "async_loop", None)) is None:
            return super()._wait_for(awaitables)
        return [asyncio.run_coroutine_threadsafe(one, loop).result() for one in awaitables]


class _RewardModel:
    def __init__(self, trainer: Any, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer, self._args = model, tokenizer, trainer.args
        self._template_options = getattr(trainer, "chat_template_kwargs", {})

    @torch.inference_mode()
    def score(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        texts = [
            whole
            if isinstance(whole := prompt + completion, str)
            else self._tokenizer.apply_chat_template(whole, tokenize=False, **self._template_options)
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        scores, size = [], self._args.per_device_train_batch_size
        for first in range(0, len(texts), size):
            inputs = self._tokenizer(
                text=texts[first : first + size],
                return_tensors="pt",
                padding=True,
                padding_side="right",
                add_special_tokens=False,
            )
            scores += self._model(**inputs.to(self._args.device)).logits[:, 0].tolist()
        return scores
