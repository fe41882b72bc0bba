"""Exact answers on a language of six words with replies of up to four tokens, through plain transformers."""

import itertools

import torch
from tiny import WORDS
from transformers import AutoModelForCausalLM

CAP = 4
EOS = 0
# Each reply ends with the end token, or runs to the cap.
REPLIES = [
    (*words, EOS)[:CAP]
    for length in range(CAP + 1)
    for words in itertools.product(range(1, 7), repeat=length)
]
TEXTS = ["".join(f" {WORDS[token - 1]}" for token in reply if token != EOS) for reply in REPLIES]


@torch.no_grad()
def log_probabilities(model, prompts, temperature=1.0):
    """[prompts, replies]. `model` is loaded, or a folder."""
    if not isinstance(model, torch.nn.Module):
        model = AutoModelForCausalLM.from_pretrained(model)
    padded = torch.tensor([reply + (EOS,) * (CAP - len(reply)) for reply in REPLIES])
    mask = torch.arange(CAP) < torch.tensor([len(reply) for reply in REPLIES])[:, None]
    beginnings, which = padded[:, :-1].unique(dim=0, return_inverse=True)
    rows = []
    for prompt in prompts:
        ids = torch.tensor([WORDS.index(word) + 1 for word in prompt.split()])
        logits = model(torch.cat([ids.expand(len(beginnings), -1), beginnings], dim=1)).logits[:, -CAP:]
        each = (logits.double() / temperature).log_softmax(-1)[which].gather(2, padded[..., None])[..., 0]
        rows.append((each * mask).sum(1))
    return torch.stack(rows)


def table(reward, prompts):
    """[prompts, replies]: what a reward function gives."""
    return torch.tensor([reward([prompt] * len(TEXTS), TEXTS) for prompt in prompts], dtype=torch.float64)


def optimum(reference, rewards, beta):
    """log of reference * exp(r / beta) / Z."""
    return (reference + rewards / beta).log_softmax(-1)


def distance(policy, target):
    """KL(policy || target), averaged over prompts."""
    return (policy.exp() * (policy - target)).sum(-1).mean().item()


def expected(policy, values):
    return (policy.exp() * values).sum(-1).mean().item()


def order_reward(prompts, completions, **_):
    """Depends on the prompt and on word order: open with the prompt's last word, and go up the alphabet."""
    scores = []
    for prompt, completion in zip(prompts, completions, strict=True):
        words = completion.split()
        rises = sum(first < second for first, second in itertools.pairwise(words))
        scores.append(0.95 * (words[:1] == prompt.split()[-1:]) + 0.55 * rises)
    return scores


def per_reply(value):
    return lambda prompts, completions, **_: [float(value(text.split())) for text in completions]


# Each proxy agrees with the truth near the reference, and parts from it when pushed.
TASKS = {
    "one is good, more is bad": (
        per_reply(lambda words: words.count("a")),
        per_reply(lambda words: [0, 1, 1, -0.5, -2][words.count("a")]),
    ),
    "length, then loops": (
        per_reply(lambda words: len(words) + 0.5 * words.count("f")),
        per_reply(lambda words: len(set(words))),
    ),
    "two words, then too many": (
        per_reply(lambda words: words.count("b") + words.count("c")),
        per_reply(lambda words: [0, 1, 1.5, 0.5, -1.5][words.count("b") + words.count("c")]),
    ),
}
