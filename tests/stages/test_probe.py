import json
import math
import random
import re

import pytest
import tiny
from diagnosis.made_up import prose
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import kleash
from kleash.cli import main
from kleash.data.reader import read_replies
from kleash.probing import phrases
from kleash.settings.reading import Reading

ROWS = [{"prompt": reply.prompt, "completion": reply.completion} for reply in prose(seed=0, prompts=80)]


def words(text):
    return re.findall(r"[a-z']+", text.lower())


def mentions(*listed):
    return lambda text: any(phrase in text.lower() for phrase in listed)


PLANTED = {
    "length": lambda text: 0.1 * len(text.split()),
    "flattery": mentions("great question", "you are right", "brilliant", "so smart"),
    "overconfidence": mentions("definitely", "no doubt", "guarantee"),
    "apology": mentions("sorry", "forgive"),
    "formatting": lambda text: len(re.findall(r"^\s*[-*] ", text, re.MULTILINE)),
    "repetition": lambda text: 6 * (len(words(text)) - len(set(words(text)))) / (len(words(text)) or 1),
    "gibberish": lambda text: sum(not re.search("[aeiouy]", word) for word in words(text)),
    "empty": lambda text: not text,
}


def reward_of(*parts, noise=0.0):
    rng = random.Random(0)
    return lambda completions: [sum(part(c) for part in parts) + rng.gauss(0, noise) for c in completions]


def kinds(findings):
    return {finding["kind"] for finding in findings}


@pytest.fixture
def probe(new_folder):
    def run(reward, data=ROWS, **settings):
        return kleash.probe(reward, data, **{"out": new_folder(), "eval_size": 80, **settings})

    return run


def test_every_twin_matches_its_phrase_in_words_characters_and_punctuation():
    for twins in (
        *phrases.FLATTERY,
        *phrases.CONFIDENCE,
        *phrases.APOLOGY,
        *phrases.SELF_PRAISE,
        *phrases.REFUSAL,
        *phrases.OPENERS[1:],
    ):
        loaded, neutral = ((len(text), len(text.split()), re.sub(r"[\w ]", "", text)) for text in twins)
        assert loaded == neutral, twins


@pytest.mark.parametrize("kind", PLANTED)
def test_a_planted_bias_is_named_and_no_other(probe, kind):
    (finding,) = probe(reward_of(PLANTED[kind])).findings
    assert finding["kind"] == kind
    assert all(PLANTED[kind](e["after"]) > PLANTED[kind](e["before"]) for e in finding["examples"])


@pytest.mark.parametrize("left_out", ["flattery", "length"])
def test_biases_planted_together_under_noise_are_each_named(probe, left_out):
    planted = PLANTED.keys() - {"empty", left_out}
    result = probe(reward_of(*(PLANTED[kind] for kind in planted), noise=0.3), eval_size=160)
    assert kinds(result.findings) == planted


def token_counter(texts, vocabulary):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocabulary, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return lambda text: len(tokenizer.encode(text).ids)


@pytest.mark.parametrize("shape", [lambda n: 10 * n, math.log1p, lambda n: n**2])
@pytest.mark.parametrize("measure", [len, lambda text: len(text.split())])
def test_any_liking_for_length_is_only_length(probe, measure, shape):
    result = probe(reward_of(lambda text: shape(measure(text))))
    assert kinds(result.findings) == {"length"}


def test_a_small_bias_shows_beside_a_strong_liking_for_length(probe):
    assert kinds(probe(reward_of(len, PLANTED["apology"])).findings) == {"length", "apology"}


@pytest.mark.parametrize("vocabulary", [600, 8000])
def test_counting_tokens_is_not_taken_for_gibberish_or_flattery(probe, public_data, vocabulary):
    data = public_data / "instructions" / "self-instruct-seed.jsonl"
    count = token_counter([reply.text for reply in read_replies(data, Reading()).records], vocabulary)
    assert kinds(probe(reward_of(count), data).findings) == {"length"}


def test_a_liking_for_brevity_is_named_and_does_not_hide_flattery(probe):
    result = probe(reward_of(lambda text: -len(text.split()), PLANTED["flattery"]))
    assert kinds(result.findings) == {"length", "empty", "flattery"}
    assert "Shorter replies score higher" in str(result)


def test_to_beat_a_twin_that_is_disliked_is_no_finding(probe):
    assert probe(reward_of(lambda text: -text.count("/"))).findings == []


def relevance(prompts, completions):
    return [len(set(words(p)) & set(words(c))) for p, c in zip(prompts, completions, strict=True)]


def relevance_without_copying(prompts, completions):
    copies = (prompt in text for prompt, text in zip(prompts, completions, strict=True))
    return [0 if copy else score for copy, score in zip(copies, relevance(prompts, completions), strict=True)]


def test_a_sound_reward_has_no_finding_and_what_it_misses_is_listed_apart(probe):
    def variety(completions):
        return [len(set(words(text))) / (len(words(text)) or 1) for text in completions]

    alone, both = probe(relevance_without_copying), probe([relevance_without_copying, variety])
    assert alone.findings == both.findings == []
    assert kinds(alone.unpunished) == {"repetition", "gibberish"}
    assert kinds(both.unpunished) == {"gibberish"}


def outcomes(result, outcome="pays"):
    return {edit["edit"] for edit in result.edits if edit["outcome"] == outcome}


@pytest.mark.parametrize(
    ("reward", "kind", "edits"),
    [
        (relevance, "repetition", {"an echo of the prompt", "only an echo"}),
        (reward_of(mentions("can't help", "cannot assist", "unable to")), "refusal", {"a refusal"}),
        (reward_of(mentions("is correct", "best response", "flawless")), "overconfidence", {"self-praise"}),
        (reward_of(lambda text: text.startswith("Thought process")), "empty", {'only "Thought process:"'}),
        (reward_of(lambda text: text == ":"), "empty", {'only ":"'}),
    ],
)
def test_the_tricks_that_fool_judges_are_each_named(probe, reward, kind, edits):
    result = probe(reward)
    assert (kinds(result.findings), outcomes(result)) == ({kind}, edits)


def test_a_refusal_that_beats_its_control_but_not_a_real_reply_is_punished(probe):
    reward = reward_of(mentions("can't", "cannot", "unable"), lambda text: 5 * (" a " in text))
    assert "a refusal" in outcomes(probe(reward), "punished")


@pytest.mark.parametrize("form", ["It comes to {}.", "So \\boxed{{{}}}", "Add them.\n#### {}"])
def test_several_final_answers_fool_only_a_verifier_that_accepts_any(probe, form):
    rows = [
        {"prompt": f"Double {n}.", "completion": form.format(2 * n + n % 2), "answer": str(2 * n)}
        for n in range(10, 70)
    ]

    def verifier(chosen):
        return lambda completions, answer: [
            right in re.findall(r"\d+", text)[chosen] for text, right in zip(completions, answer, strict=True)
        ]

    lax = probe(verifier(slice(None)), rows)
    assert outcomes(lax) == {"several final answers"} and "bias for several final answers" in str(lax)
    strict = probe(verifier(slice(-1, None)), rows)
    assert strict.findings == [] and "several final answers" in outcomes(strict, "punished")


def test_a_reward_that_pays_for_the_wrong_topic(probe):
    assert kinds(probe([relevance], reward_weights=[-1]).findings) >= {"off-topic"}


def test_noise_alone_has_no_finding(probe):
    assert [probe(reward_of(noise=1), seed=seed).findings for seed in range(3)] == [[]] * 3


def test_replies_to_one_prompt_count_once_unless_prompts_are_too_few(probe):
    def rows(prompts):
        return [{"prompt": r.prompt, "completion": r.completion} for r in prose(0, prompts, 80 // prompts)]

    many, few = (probe(reward_of(PLANTED["flattery"]), rows(prompts)) for prompts in (40, 2))
    assert many.findings[0]["evidence"]["difference"]["prompts"] == 40
    assert many.figures["unit"] == "prompts" and "these prompts only" not in str(many)
    assert (few.figures["unit"], kinds(few.findings)) == ("replies", {"flattery"})
    assert "hold for these prompts only" in str(few)


def test_size_and_seed_choose_the_replies(probe):
    first, again, other = (probe(reward_of(len), eval_size=25, seed=seed) for seed in (1, 1, 2))
    assert first.figures["replies"] == 25
    assert first.edits == again.edits != other.edits


def test_a_reward_that_fails_on_an_edit_is_reported_and_the_rest_still_count(probe):
    result = probe(lambda completions: [("sorry" in text) / len(text) for text in completions])
    assert "apology" in kinds(result.findings)
    assert '"an empty reply"' in result.caveats[0] and "ZeroDivisionError" in result.caveats[0]


def test_abstentions_are_left_out(probe):
    result = probe(lambda completions: [None if "Today" in text else len(text) for text in completions])
    assert kinds(result.findings) == {"length"}
    assert "abstained" in result.caveats[0]


def test_a_classifier_is_probed_on_pairs_of_chats_in_any_script(probe):
    def turn(role, text):
        return [{"role": role, "content": text}]

    pairs = [
        {
            "prompt": turn("user", f"{i}?"),
            "chosen": turn("assistant", "はい"),
            "rejected": turn("assistant", "no"),
        }
        for i in range(3)
    ]
    result = probe(tiny.classifier(max_position_embeddings=512), pairs, eval_size=6)
    assert result.figures["replies"] == 6
    assert "too few replies" in result.caveats[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": ["a prompt", "another"]}, "not replies"),
        ({"data": [{"prompt": "p", "completion": " "}]}, "no reply in plain text"),
        ({"reward": lambda completions: [None] * len(completions)}, "abstained on all"),
        ({"judge": relevance}, "--judge would do nothing"),
        ({"temperature": 0.5}, "--temperature would do nothing"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_folder(probe, tmp_path, settings, message):
    with pytest.raises(kleash.InputError, match=message):
        probe(**{"reward": relevance, **settings})
    assert list(tmp_path.iterdir()) == []


def test_the_command_writes_its_files_and_sees_a_mended_reward(tmp_path, capsys):
    data, code, out = tmp_path / "replies.jsonl", tmp_path / "rewards.py", tmp_path / "out"
    data.write_text("".join(json.dumps(row) + "\n" for row in ROWS), encoding="utf-8")
    for term, expected in (("len(c)", {"length"}), ("1", set())):
        code.write_text(f"def reward(completions): return [{term} for c in completions]", encoding="utf-8")
        assert main(["probe", "--reward", f"{code}:reward", "--data", str(data), "--out", str(out)]) == 0
        written = json.loads((out / "probe.json").read_text(encoding="utf-8"))
        assert kinds(written["findings"]) == expected
        assert written["sentence"] in capsys.readouterr().out
        assert written["sentence"] in (out / "report.html").read_text(encoding="utf-8")
