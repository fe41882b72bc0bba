"""Tiny models, opened as the stages open them."""

import torch

from kleash.data.records import Prompt
from kleash.devices.placement import Placement
from kleash.models.language_model import load_language_model
from kleash.models.spec import encoder_of, find_model
from kleash.settings.shared import Prompting, Running
from kleash.tokenization.prompts import encode_prompt


def language_model(model, temperature=1.0, **running):
    source = find_model(model, "--policy", trust_remote_code=False)
    placement = Placement.choose(Running(**{"device": "cpu", **running}))
    return load_language_model(source, encoder_of(source, Prompting()), placement, temperature)


def prompts(model, texts, cap):
    return [encode_prompt(Prompt(text), model.encoder, cap) for text in texts]


@torch.no_grad()
def plain_logprobs(network, example, temperature=1.0):
    """Through the model's own forward, one sequence alone."""
    logprobs = (network(torch.tensor([example.tokens])).logits[0] / temperature).log_softmax(-1)
    return torch.stack([logprobs[position - 1, example.tokens[position]] for position in example.trained])
