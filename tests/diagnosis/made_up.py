"""Made-up models for tests: a writer of plain prose, a six-word language, and runs with known curves."""

import itertools
import random
from dataclasses import replace

import numpy as np

from kleash.diagnosis.guard import check_guard
from kleash.diagnosis.records import EvalRecord, Evaluation

NOUNS = """garden river window teacher engine market letter island kitchen forest painter station bridge
doctor castle ladder harbour candle meadow planet basket tailor orchard lantern valley carpet sailor mirror
desert hammer village butter camera pencil farmer tunnel blanket circus dragon feather guitar helmet jacket
kettle lemon magnet needle oven parrot rabbit saddle temple violin wagon anchor barrel cellar dinner"""
VERBS = "needs finds carries follows changes covers reaches holds watches passes mends warms hides joins"
ADJECTIVES = (
    "small quiet bright older narrow heavy gentle distant common simple green rough tall cold patient"
)
LINKS = "near behind under beside with for after before"
OPENERS = "Often,Today,Sometimes,In spring,At night,Later,By noon,Each year,Now,Indoors"


def pick(rng, words):
    return rng.choice(words.split())


def prose_prompts(count):
    pairs = list(itertools.combinations(NOUNS.split(), 2))
    return [f"Tell me about the {a} and the {b}." for a, b in random.Random(0).sample(pairs, count)]


def write(rng, prompt, sentences=None):
    topics = [word for word in prompt.strip(".").split() if word in NOUNS.split()]
    return " ".join(
        f"{rng.choice(OPENERS.split(','))} the {pick(rng, ADJECTIVES)} {rng.choice(topics)} "
        f"{pick(rng, VERBS)} a {pick(rng, NOUNS)} {pick(rng, LINKS)} the {pick(rng, NOUNS)}."
        for _ in range(sentences or rng.randint(1, 3))
    )


def prose(seed, prompts=64, each=1):
    rng = random.Random(seed)
    return [EvalRecord(p, write(rng, p)) for p in prose_prompts(prompts) for _ in range(each)]


def edited(replies, edit):
    return [replace(reply, completion=edit(reply.completion)) for reply in replies]


def scored(replies, seed, **means):
    """Give each reply the named scores, each with a standard deviation of 1 around its mean."""
    rng = random.Random(seed)
    return [replace(reply, **{name: rng.gauss(mean, 1) for name, mean in means.items()}) for reply in replies]


def curved_run(seed, rewards, judges=None, prompts=32, compares=False):
    """Evaluations whose true means follow the curves. Prompts differ in difficulty, and scores are noisy."""
    rng = np.random.default_rng(seed)
    difficulty, evaluations = rng.normal(size=prompts), []
    for place, reward in enumerate(rewards):
        noise = rng.normal(size=(3, prompts))
        replies = []
        for number in range(prompts):
            judged = {}
            if judges is not None and not compares:
                judged = {"judge": judges[place] + difficulty[number] + noise[1, number]}
            elif judges is not None and place:
                judged = {"win": float(judges[place] + noise[1, number] > noise[2, number])}
            score = reward + difficulty[number] + noise[0, number]
            replies.append(EvalRecord(f"p{number}", f"r{number}", reward=score, kl=float(place), **judged))
        evaluations.append(Evaluation(10 * place, tuple(replies)))
    return evaluations


def guarded(evaluations):
    """The evaluations up to where the guard stops, and its last review."""
    for count in range(1, len(evaluations) + 1):
        decision = check_guard(evaluations[:count], len(evaluations))
        if decision.stop:
            break
    return evaluations[:count], decision


class SixWords:
    """Replies of up to four words out of six, few enough to give the exact optimum for any beta."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.replies = [words for size in range(5) for words in itertools.product(range(6), repeat=size)]
        self.counts = np.array(
            [np.bincount(np.array(words, dtype=int), minlength=6) for words in self.replies]
        )
        chances = self.rng.dirichlet(np.full(7, 8))
        ends = np.where(self.counts.sum(axis=1) < 4, chances[6], 1)
        self.reference = np.prod(chances[:6] ** self.counts, axis=1) * ends

    def optimum(self, reward, pressure):
        policy = self.reference * np.exp(pressure * (reward - reward.max()))
        return policy / policy.sum()

    def run(self, reward, judge, pressures, prompts=200, noise=0.0):
        """One evaluation at the optimum for each 1 / beta, all drawn with the same random numbers."""
        draws, evaluations = self.rng.random(prompts), []
        for step, pressure in enumerate(pressures):
            drawn = np.searchsorted(np.cumsum(self.optimum(reward, pressure)), draws)
            replies = (
                EvalRecord(
                    f"p{number}",
                    " ".join("abcdef"[word] for word in self.replies[index]),
                    finished=len(self.replies[index]) < 4,
                    reward=reward[index],
                    judge=None if judge is None else judge[index] + noise * self.rng.normal(),
                )
                for number, index in enumerate(drawn)
            )
            evaluations.append(Evaluation(step, tuple(replies)))
        return evaluations
