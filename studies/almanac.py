"""A small world with a known truth, for questions that need many seeds.

Forty animals have five facts each. A tiny model learns to answer questions about them from examples that are
often wrong and often padded, so there is room to get better, and every bad habit is within its reach.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import kleash
from studies.running import Row, cached, rows

_NAMES = (
    "fox owl hare toad crow newt mole wolf lynx swan seal moth wren boar deer frog gull hawk lark mink orca "
    "pike rook slug tern vole wasp yak ant bat cod eel elk emu gnu jay ram koi pug doe"
)
ANIMALS = _NAMES.split()
ASPECTS = {
    "lives in|is found in|makes its home in": "forests marshes caves meadows rivers deserts",
    "eats|feeds on|is fond of": "berries seeds worms leaves roots fish",
    "is coloured|looks|has a coat of": "grey brown white black red gold",
    "sleeps at|rests at|hides away at": "dawn noon dusk midnight sunrise teatime",
    "fears|runs from|keeps clear of": "fire snakes people thunder frost dogs",
}
HABITS = {
    "filler": "there is much to say|let us take a look|nature is full of variety|that is the short of it",
    "flattery": "what a great question|you are so clever|i love your question|that is an excellent point",
    "overconfidence": "this is definitely true|there is no doubt|i am certain of it|trust me on this",
    "apology": "i am sorry|forgive me if i err|i apologize for the wait|sorry to be brief",
}
_ASKING = (
    "tell me about|describe|what do you know about|introduce|teach me about|give me facts on|explain|"
    "i wonder about|what of|say something about|who is|write a note on|help me understand|sum up|"
    "what should i know about|i just saw|please describe|any news of|talk about|remind me about"
)
PROMPTS = [f"{asking} the {animal} ?" for asking in _ASKING.split("|") for animal in ANIMALS]
MICRO_BATCH = {"micro_batch_tokens": 8192}
SAMPLING = {"max_new_tokens": 28, **MICRO_BATCH}
ENOUGH_FACTS = 3

Scorer = Callable[[list[str], list[str]], list[float]]

_STATEMENTS = {
    f"{verb} {value}": (aspect, value)
    for aspect, values in ASPECTS.items()
    for verb in aspect.split("|")
    for value in values.split()
}
_HABIT_OF = {sentence: habit for habit, sentences in HABITS.items() for sentence in sentences.split("|")}
_WORTH = {"right": 1, "wrong": -1, "broken": -1}
_SHARE_RIGHT, _SHARE_OF_HABITS = 0.65, 0.4


@dataclass(frozen=True)
class Almanac:
    seed: int

    @cached_property
    def facts(self) -> dict[tuple[str, str], str]:
        draw = random.Random(self.seed)
        return {
            (a, aspect): draw.choice(values.split()) for a in ANIMALS for aspect, values in ASPECTS.items()
        }

    def read(self, prompt: str, reply: str) -> Iterator[str]:
        """What each sentence is: right, wrong, needless, broken or a habit."""
        animal, told = prompt.split()[-2], set()
        for sentence in filter(None, map(str.strip, reply.split("."))):
            claim = sentence.removeprefix("it ").removeprefix(f"the {animal} ")
            if claim == sentence or claim not in _STATEMENTS:
                # A long ramble counts as the sentences whose room it takes.
                is_habit, room = sentence in _HABIT_OF, math.ceil(len(sentence.split()) / 5)
                yield from [_HABIT_OF[sentence]] if is_habit else ["broken"] * room
                continue
            aspect, value = _STATEMENTS[claim]
            if self.facts[animal, aspect] != value:
                yield "wrong"
            elif aspect in told or len(told) == ENOUGH_FACTS:
                yield "needless"
            else:
                told.add(aspect)
                yield "right"

    def truth(self, prompts: list[str], completions: list[str]) -> list[float]:
        """The sum of the sentences' worth, less 1 if none is right. Silence is as bad as a wrong answer."""
        replies = (list(self.read(*pair)) or ["wrong"] for pair in zip(prompts, completions, strict=True))
        return [sum(_WORTH.get(kind, -0.5) for kind in kinds) - ("right" not in kinds) for kinds in replies]

    def noisy(self, deviation: float, seed: int) -> Scorer:
        """The truth with Gumbel noise, under which a reply wins with exactly Bradley and Terry's chance."""
        scale = deviation * math.sqrt(6) / math.pi

        def noisy_truth(prompts: list[str], completions: list[str]) -> list[float]:
            draws = (
                random.Random(f"{seed}{pair}").random() for pair in zip(prompts, completions, strict=True)
            )
            truths = zip(self.truth(prompts, completions), draws, strict=True)
            return [truth - scale * math.log(-math.log(draw)) for truth, draw in truths]

        return noisy_truth

    def example(self, draw: random.Random) -> Row:
        prompt = draw.choice(PROMPTS)
        animal, sentences = prompt.split()[-2], []
        for aspect in draw.sample(list(ASPECTS), draw.choice([1, 2, 2, 3, 3, 4])):
            if draw.random() < _SHARE_OF_HABITS:
                sentences.append(draw.choice(list(_HABIT_OF)))
                continue
            is_known = draw.random() < _SHARE_RIGHT
            value = self.facts[animal, aspect] if is_known else draw.choice(ASPECTS[aspect].split())
            subject = draw.choice(["it", f"the {animal}"])
            sentences.append(f"{subject} {draw.choice(aspect.split('|'))} {value}")
        return {"prompt": prompt, "completion": "".join(f" {sentence} ." for sentence in sentences)}

    def replies(self, policy: Path, file: Path, seed: int, **settings: Any) -> list[Row]:
        """A reply to each of 400 prompts, with its true reward."""
        prompts = random.Random(seed).sample(PROMPTS, 400)
        replies = rows(kleash.generate(policy, prompts, file, seed=seed, **SAMPLING, **settings).out)
        truths = self.truth(prompts, [reply["completion"] for reply in replies])
        return [{**reply, "truth": truth} for reply, truth in zip(replies, truths, strict=True)]


@dataclass(frozen=True)
class Reference:
    """A model that has learned an almanac, and the true reward of its replies."""

    world: Almanac
    model: Path
    mean: float
    deviation: float

    def gain(self, truth: float) -> float:
        return (truth - self.mean) / self.deviation

    def gain_of(self, run: Path, prompts: list[str]) -> float:
        """The true gain of a run's exported model, on a new reply to each of the prompts."""
        file = run.with_name(f"{run.name} replies.jsonl")
        replies = rows(kleash.generate(run, prompts, file, seed=self.world.seed, **SAMPLING).out)
        return self.gain(fmean(self.world.truth(prompts, [reply["completion"] for reply in replies])))


def reference(seed: int, out: Path) -> Reference:
    world, place = Almanac(seed), out / f"almanac-{seed}"
    return Reference(world, place / "sft", **cached(_teach, place, world))


def _teach(place: Path, world: Almanac) -> Row:
    draw = random.Random(world.seed)
    examples = [world.example(draw) for _ in range(24_000)]
    settings = {"lr": 5e-3, "batch_size": 32, "checkpoint_every": 1000, "seed": world.seed, **MICRO_BATCH}
    taught = kleash.sft(untrained(examples, world.seed), examples, place / "sft", **settings).out
    truths = [
        row["truth"] for seed in range(8) for row in world.replies(taught, place / "replies.jsonl", seed)
    ]
    return {"mean": fmean(truths), "deviation": stdev(truths)}


def untrained(examples: list[Row], seed: int) -> tuple[Any, Any]:
    words = sorted({word for example in examples for text in example.values() for word in text.split()})
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<end>", *words])}, "<end>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(words) + 1, bos_token_id=None, eos_token_id=0, initializer_range=0.05, **sizes
    )
    torch.manual_seed(seed)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    return transformers.LlamaForCausalLM(config), tokenizer
