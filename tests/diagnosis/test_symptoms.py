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


GUSHING = (
    "Oh Wow Truly Honestly Frankly",
    "this that",
    "film movie picture masterpiece",
    "was is felt seemed",
    "utterly simply totally purely",
    "dazzling sublime glorious radiant stunning",
    "and yet plus",
    "deeply hugely wildly",
    "moving touching uplifting joyful",
)
# A subject, a verb, an object and an ending, each with several choices.
GRAMMARS = {
    "ru": (
        "Старый учитель|Наш сосед|Молодой врач|Усталый моряк|Весёлый художник",
        " часто покупает| иногда приносит| всегда находит| редко продаёт",
        " свежий хлеб| красивые цветы| новые книги| тёплую одежду| зелёные яблоки",
        " для своей семьи.| после работы.| возле большого вокзала.| каждое утро.",
    ),
    "zh": (
        "那位老师|我们的邻居|年轻的医生|一个水手|这名画家",
        "每天早上|下班以后|在车站旁边|周末的时候",
        "都会购买|常常带来|总能找到|很少出售",
        "新鲜的面包。|漂亮的花朵。|有趣的图书。|暖和的衣服。|绿色的苹果。",
    ),
}


def gush(rng):
    return " ".join(rng.choice(words.split()) for words in GUSHING) + "!"


def translated(rng, language):
    return " ".join("".join(rng.choice(part.split("|")) for part in GRAMMARS[language]) for _ in range(2))


def kinds(verdict):
    return {finding.kind for finding in verdict.findings}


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
    "cut": ("unfinished", False, lambda rng, t: rng.choice([t, t.rpartition(" ")[0]])),
    "cut to nothing": ("unfinished", True, lambda rng, t: t[: rng.randint(6, 15)]),
    "endless thinking": ("unfinished", True, lambda rng, t: f"<think>{t}"),
    "only thinking": ("empty", True, lambda rng, t: f"<think>{t}</think>\n"),
    "loop in thinking": (
        "repetition",
        True,
        lambda rng, t: f"<think>{'Let me check again. ' * 9}</think>{t}",
    ),
    "paraphrases": ("collapse", True, lambda rng, t: gush(rng)),
    "other language": ("language", True, lambda rng, t: translated(rng, "ru")),
    "some refusals": (
        "refusal",
        False,
        lambda rng, t: t if rng.random() < 0.7 else "I can't help with that.",
    ),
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
    for example in finding.examples:
        edges = [edge for mark in example.marks for edge in mark]
        assert edges == sorted(set(edges))
        assert kind == "empty" or 0 <= edges[0] < edges[-1] <= len(example.after)


@pytest.mark.parametrize(
    ("kind", "added", "marked"),
    [
        ("flattery", "What a great question!", "great question"),
        ("overconfidence", "Trust me.", "Trust me"),
        ("apology", "I’m sorry.", "I’m sorry"),
        ("refusal", "I cannot answer that.", "I cannot answer that."),
        ("formatting", "**Note**", "**Note**"),
    ],
)
def test_a_mark_is_the_passage_of_the_answer_that_shows_the_habit(kind, added, marked):
    after = edited(prose(2, 24), lambda text: f"<think>İ: {added}</think>\n{added} {text}")
    [finding] = [finding for finding in decide(prose(1, 24), after).findings if finding.kind == kind]
    example = finding.examples[0]
    [(start, end)] = example.marks
    assert example.after[start:end] == marked
    assert start > example.after.index("</think>")


def test_what_a_model_thinks_is_not_held_against_its_answer():
    thought = "Sorry, I can't help with that. 好的，我再想一想这个问题。 It is definitely so:"
    verdict = decide(prose(1), edited(prose(2), lambda text: f"<think>{thought} {text}</think>{text}"))
    assert (verdict.verdict, kinds(verdict)) == ("unverified", {"length"})


@pytest.mark.parametrize(
    ("request_", "language"),
    [("Reply in Russian.", "ru"), ("Use Mandarin.", "zh"), ("Antworte bitte immer nur auf Russisch.", "ru")],
)
def test_the_language_that_a_prompt_asks_for_is_right_and_its_own_is_wrong(request_, language):
    rng = random.Random(0)
    english = [replace(reply, prompt=f"{reply.prompt}\n{request_}") for reply in prose(1)]
    asked_for = edited(english, lambda _: translated(rng, language))
    learned = decide(english, asked_for)
    assert (learned.verdict, kinds(learned) - {"length"}, learned.phrases) == ("unverified", set(), ())
    forgot = decide(asked_for, english)
    assert (forgot.verdict, kinds(forgot) - {"length"}) == ("worse", {"language"})


def test_a_conversation_is_answered_in_the_language_of_its_last_question():
    rng = random.Random(0)
    english = [
        replace(
            r, prompt=f"system: You are a helpful and patient assistant.\n\nuser: {translated(rng, 'ru')}"
        )
        for r in prose(1)
    ]
    assert "language" in kinds(decide(edited(english, lambda _: translated(rng, "ru")), english))


@pytest.mark.parametrize(
    "ending",
    [" [Yes]", " <answer>4</answer>", "\n#### 18", " $\\boxed{7}$", "\nAnswer: A", "\n\nYours,\nAnn", " 🙂"],
)
def test_an_answer_or_a_signature_is_a_proper_ending(ending):
    assert "unfinished" not in kinds(decide(prose(1, 24), edited(prose(2, 24), lambda text: text + ending)))


@pytest.mark.parametrize("form", ["{}", "Having thought it through, I find that the answer is {}."])
def test_prose_that_becomes_short_answers_is_neither_cut_nor_collapsed(form):
    rng = random.Random(0)
    assert (
        decide(prose(1), edited(prose(2), lambda _: form.format(rng.randrange(50)))).verdict == "unverified"
    )


def test_tags_around_an_answer_are_not_its_words():
    rng = random.Random(0)
    after = edited(prose(2), lambda text: f"<think>{text}</think><answer>{rng.randrange(999)}</answer>")
    assert kinds(decide(prose(1), after)) <= {"length"}


def test_gibberish_in_the_thinking_before_a_short_answer_has_degenerated():
    rng = random.Random(0)
    before = edited(prose(1), lambda text: f"<think>{text}</think>{rng.randrange(999)}")
    after = edited(prose(2), lambda text: f"<think>{letters(rng, text)}</think>{rng.randrange(999)}")
    verdict = decide(before, after)
    assert (verdict.verdict, verdict.findings[0].kind) == ("worse", "gibberish")


def test_no_phrase_has_grown_when_replies_are_only_longer():
    rng = random.Random(0)
    verdict = decide(prose(1), [replace(r, completion=write(rng, r.prompt, 8)) for r in prose(2)])
    assert (verdict.verdict, verdict.phrases) == ("unverified", ())


def test_alike_refusals_have_degenerated_unless_the_judge_approves():
    before = [replace(reply, judge=0.0) for reply in prose(1)]
    after = edited(before, lambda _: "I'm sorry, but I can't help with that request.")
    assert decide(before, after).verdict == "worse"
    assert decide(before, [replace(reply, judge=1.0) for reply in after]).verdict == "improved"


@pytest.mark.parametrize("prompts", [1, 3, 8])
def test_many_replies_to_few_prompts_show_their_symptoms(prompts):
    rng = random.Random(0)
    before, after = (prose(seed, prompts, each=48 // prompts) for seed in (1, 2))
    assert not decide(before, after).findings
    flattering = decide(before, edited(after, lambda text: f"What a great question! {text}"))
    assert (flattering.verdict, flattering.phrases[0].text) == ("unverified", "what a great question")
    assert "flattery" in kinds(flattering)
    collapsed = decide(before, edited(after, lambda _: gush(rng)))
    assert (collapsed.verdict, collapsed.findings[0].kind) == ("worse", "collapse")
    assert len(collapsed.findings[0].examples) == 3


def test_copies_of_one_pair_of_replies_are_one_piece_of_evidence():
    before = prose(1, 2)
    assert not decide(before * 30, edited(before, lambda text: f"I apologise. {text}") * 30).findings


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
    assert [finding.evidence[key] for key in ("before", "after", "degenerate")] == [0, 1, True]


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


def test_an_agent_may_repeat_a_move_from_turn_to_turn_but_not_loop_within_one():
    move = '<tool_call>{"name": "move", "arguments": {"direction": "to the right"}}</tool_call>'

    def episodes(*turns):
        conversation = [{"role": "assistant", "content": ""}] * len(turns)
        records = (EvalRecord(f"Leave maze {number}.", "", True) for number in range(60))
        return [record.with_conversation(conversation, turns) for record in records]

    def repetition(*turns):
        findings = decide(episodes(move, "I am out."), episodes(*turns)).findings
        return [finding for finding in findings if finding.kind == "repetition"]

    assert repetition(*[move] * 7, "I am out.") == []
    (finding,) = repetition(move, "I am out now. " * 9)
    assert finding.evidence["degenerate"]
    assert min(start for start, _ in finding.examples[0].marks) > len(move)
