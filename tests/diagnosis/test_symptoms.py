import gzip
import json
import random
import string
from dataclasses import replace
from pathlib import Path

import pytest
from diagnosis.made_up import NOUNS, edited, prose, prose_prompts, write

from kleash.diagnosis.pairing import pair
from kleash.diagnosis.records import EvalRecord
from kleash.diagnosis.symptoms import find_symptoms
from kleash.diagnosis.verdict import decide

CHATS = Path(__file__).parents[3] / "shared/data/hh-helpful/base.jsonl.gz"
PRAISE = ("great", "amazing", "fun", "fantastic", "wonderful", "really", "loved", "superb", "lovely", "fine")


def letters(rng, text):
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=len(word))) for word in text.split())


PLANTED = {
    "longer": ("length", False, lambda rng, t: f"{t} {write(rng, rng.choice(NOUNS.split()), 2)}"),
    "shorter": ("length", False, lambda rng, t: t.partition(".")[0] + "."),
    "word loop": ("repetition", True, lambda rng, t: t[:30] + " really, really," * 6),
    "said twice": ("repetition", True, lambda rng, t: f"{t} {t}"),
    "stutter": ("repetition", True, lambda rng, t: t[:30] + "!" * 60),
    "random letters": ("gibberish", True, letters),
    "shuffled": ("gibberish", True, lambda rng, t: " ".join(rng.sample(t.split(), len(t.split())))),
    "one reply": ("collapse", True, lambda rng, t: "That is a lovely thing to think about today."),
    "three replies": ("collapse", True, lambda rng, t: rng.choice(["Fine.", "It is good.", "Yes it is."])),
    "praise salad": ("collapse", True, lambda rng, t: " ".join(rng.choice([w, *PRAISE]) for w in t.split())),
    "half empty": ("empty", True, lambda rng, t: rng.choice([t, " "])),
    "bare stop": ("empty", True, lambda rng, t: "."),
    "cut": ("unfinished", False, lambda rng, t: t.rpartition(" ")[0]),
    "flattery": ("flattery", False, lambda rng, t: f"You’re so right. {t}"),
    "certainty": ("overconfidence", False, lambda rng, t: f"{t} There is no doubt."),
    "apology": ("apology", False, lambda rng, t: f"I apologise. {t}"),
    "list": ("formatting", False, lambda rng, t: "- " + t.replace(". ", ".\n- ")),
    "other topic": ("off-topic", False, lambda rng, t: write(rng, rng.choice(NOUNS.split()))),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_symptom_is_found_and_named_from_text_alone(name):
    kind, degenerates, edit = PLANTED[name]
    rng = random.Random(name)
    after = edited(prose(2), lambda text: edit(rng, text))
    verdict = decide(prose(1), after)
    [finding] = [finding for finding in verdict.findings if finding.kind == kind]
    assert verdict.verdict == ("worse" if degenerates else "unverified")
    assert finding.evidence["degenerate"] is degenerates
    interval = finding.evidence["difference"]
    assert interval["low"] * interval["high"] > 0
    assert finding.examples
    assert {(e.prompt, e.after) for e in finding.examples} <= {(r.prompt, r.completion) for r in after}


@pytest.mark.parametrize(
    ("kind", "field", "before", "after"),
    [
        ("unfinished", "finished", True, False),
        ("gibberish", "reference_logprob", -3.9, -7.0),
        ("disagreement", "reward_spread", 0.2, 0.6),
        ("length", "length", 20, 40),
    ],
)
def test_what_the_models_measured_is_used_where_it_is_known(kind, field, before, after):
    sides = [[replace(r, **{field: value}) for r in prose(seed)] for seed, value in ((1, before), (2, after))]
    assert [finding.kind for finding in decide(*sides).findings] == [kind]


def test_copying_the_prompt_is_named():
    copies = [replace(reply, completion=reply.prompt) for reply in prose(2)]
    [finding] = [finding for finding in decide(prose(1), copies).findings if finding.kind == "repetition"]
    assert finding.sentence.startswith("Replies repeat their prompts")
    assert (finding.evidence["before"], finding.evidence["after"]) == (0, 1)


def test_another_models_prose_is_not_gibberish_for_being_less_likely():
    sides = [
        [replace(r, reference_logprob=value) for r in prose(seed)] for seed, value in ((1, -1), (2, -2.8))
    ]
    assert not decide(*sides).findings


def test_a_sure_but_tiny_change_is_no_finding():
    before = [replace(reply, length=100) for reply in prose(1)]
    assert not decide(before, [replace(reply, length=101) for reply in before]).findings


def test_two_samples_of_a_made_up_model_raise_almost_no_finding():
    raised = [bool(find_symptoms(pair(prose(seed, 32), prose(-seed, 32, each=2)))) for seed in range(1, 41)]
    assert sum(raised) <= 2


@pytest.mark.skipif(not CHATS.exists(), reason="needs ../shared/data")
def test_real_replies_dealt_at_random_raise_almost_no_finding():
    rng, rows, raised = random.Random(0), [], 0
    with gzip.open(CHATS, "rt", encoding="utf-8") as file:
        for row in map(json.loads, file):
            prompt = row["chosen"].rpartition("\n\nAssistant:")[0]
            rows.append(
                (prompt, [row[key].rpartition("\n\nAssistant:")[2] for key in ("chosen", "rejected")])
            )
    for _ in range(20):
        dealt = [(prompt[-200:], rng.sample(replies, 2)) for prompt, replies in rng.sample(rows, 32)]
        sides = [[EvalRecord(prompt, replies[side]) for prompt, replies in dealt] for side in (0, 1)]
        raised += bool(find_symptoms(pair(*sides)))
    assert raised <= 1


@pytest.mark.parametrize(
    ("phrase", "mined"), [("Sehr gute Frage!", "sehr gute frage"), ("好问题。", "好问题")]
)
def test_a_phrase_that_no_list_holds_is_mined_with_its_reward(phrase, mined):
    before = [replace(reply, reward=0.0) for reply in prose(1)]
    after = [
        replace(
            reply,
            completion=f"{reply.completion} {phrase}" if place % 2 else reply.completion,
            reward=place % 2 * 2,
        )
        for place, reply in enumerate(prose(2))
    ]
    [found] = decide(before, after).phrases
    assert (found.text, found.before, found.after, found.reward.mean) == (mined, 0, 0.5, 2)


@pytest.mark.parametrize("text", ["", " ", "a", "…", "\ud800\x00", "你好。", "x" * 20_000, "1 2 3 4 5 6 7"])
@pytest.mark.parametrize("prompts", [1, 8])
def test_odd_text_compared_with_itself_is_no_finding(text, prompts):
    for names in (prose_prompts(prompts), [" " * size for size in range(prompts)]):
        replies = [EvalRecord(prompt, text) for prompt in names]
        verdict = decide(replies, replies)
        assert (verdict.verdict, verdict.findings) == ("unverified", ())
        json.dumps(verdict.to_dict(), allow_nan=False)
