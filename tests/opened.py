"""Tiny models, opened as the stages open them."""

import torch

from kleash.data.records import Prompt
from kleash.models.loader import PolicyLoader
from kleash.rollouts.generator import RolloutGenerator
from kleash.settings.inference import GenerateSettings
from kleash.tokenization.prompts import encode_prompt


def language_model(model, temperature=1.0, **running):
    settings = GenerateSettings(model, [], "unused.jsonl", **{"device": "cpu", **running})
    return PolicyLoader.find(model, settings).load_frozen(temperature)[0]


def prompts(model, texts, max_new_tokens):
    return [encode_prompt(Prompt(text), model.tokenizer, max_new_tokens) for text in texts]


def rollout(model, texts, max_new_tokens, stop=(), **options):
    return RolloutGenerator(model, stop).sample(prompts(model, texts, max_new_tokens), (0,), **options)


@torch.no_grad()
def plain_logprobs(network, example, temperature=1.0):
    """Through the model's own forward, one sequence alone."""
    logprobs = (network(torch.tensor([example.tokens])).logits[0] / temperature).log_softmax(-1)
    return torch.stack([logprobs[position - 1, example.tokens[position]] for position in example.trained])
