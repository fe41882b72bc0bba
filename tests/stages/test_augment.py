import signal
from dataclasses import replace
from random import Random
from unittest.mock import patch

import pytest
import tiny
import torch
from outputs import metrics, no_charts, rows, snapshot, weights

import kleash
from kleash import InputError
from kleash.data.records import Comparison, Prompt
from kleash.devices.placement import Placement
from kleash.diagnosis.detectors.text import split_words
from kleash.probing import phrases, stock_phrases
from kleash.probing.counterfactuals import Corpus, worse_reply
from kleash.probing.filler import Filler
from kleash.settings.shared import Running
from kleash.supervised import augmentation, loop
from kleash.supervised.preferences import BradleyTerryLoss, RewardPair

# The longer reply always wins, and it has "a b" in it.
PAIRS = [
    {"prompt": prompt, "chosen": " " + " ".join(["a", "b", *tiny.WORDS[2 : 3 + i % 4]]), "rejected": " c d"}
    for i, prompt in enumerate(tiny.prompts(3))
]
SETTINGS = {"lr": 5e-3, "epochs": 3, "batch_size": 18}
TEXTS = {
    "English": ("Why {0}?", " The {0} is big. It has three parts of {0}.\n", "No {0} idea."),
    "Chinese": ("为什么{0}？", "因为天{0}很蓝。云也很白{0}。", "不知道{0}。"),
}


def fit(out, data=PAIRS, **settings):
    with no_charts(), patch("kleash.stages.reward._PROBED_REPLIES", 12):
        return kleash.reward(tiny.language_model(), data, out, **{**SETTINGS, **settings})


@pytest.fixture(scope="module")
def augmented(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("augmented") / "rm", augment=True)


def comparisons(language, count=20):
    texts = ([text.format(chr(0x4E00 + number)) for text in TEXTS[language]] for number in range(count))
    return [Comparison(Prompt(prompt), chosen, rejected) for prompt, chosen, rejected in texts]


def draws(pairs, can_read=lambda _: True, count=200):
    corpus = Corpus(pairs, can_read)
    return [worse_reply(pairs[0], corpus, Random(seed)) for seed in range(count)]


def test_only_the_augmented_model_punishes_padding(augmented, tmp_path):
    padded = [{**row, "rejected": row["chosen"] + " f e f e"} for row in PAIRS]
    plain, cured = (
        kleash.score(folder, padded, tmp_path / "scores.jsonl").accuracy
        for folder in (augmented.out / "plain", augmented.out)
    )
    # No pair shows padding, so the plain model may like it or be indifferent.
    assert plain < 2 / 3 and cured > 0.8
    assert augmented.accuracy == 1


def test_before_is_the_model_that_a_plain_run_gives(augmented, tmp_path):
    plain = fit(tmp_path / "rm")
    assert plain.probe is None
    assert torch.equal(weights(plain.out), weights(augmented.out / "plain"))
    assert plain.steps == augmented.steps
    assert augmented.probe["before"]["accuracy"] == plain.figures["accuracy"]


def test_the_result_and_the_report_show_both_probes(augmented):
    before, after = (
        {edit["edit"]: edit["outscores_original"] for edit in augmented.probe[side]["edits"]}
        for side in ("before", "after")
    )
    assert before != after
    (line,) = (line for line in str(augmented).splitlines() if "a paragraph of filler" in line)
    assert line.split()[-2:] == [f"{side['a paragraph of filler']:.0%}" for side in (before, after)]
    page = (augmented.out / "report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("Before and after", "a paragraph of filler", "Augmented"))


def test_it_resumes_exactly_from_within_either_fit(augmented, tmp_path, monkeypatch):
    mean_losses, calls = loop.mean_losses, []

    def interrupting(*args, **options):
        calls.append(None)
        if len(calls) in (4, augmented.steps + 6):
            signal.raise_signal(signal.SIGTERM)
        return mean_losses(*args, **options)

    monkeypatch.setattr(loop, "mean_losses", interrupting)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fit(tmp_path / "rm", augment=True)
    with pytest.raises(InputError, match="--augment was true"):
        fit(tmp_path / "rm")
    resumed = fit(tmp_path / "rm", augment=True)
    assert len(calls) <= 2 * augmented.steps + 2
    assert torch.equal(weights(resumed.out), weights(augmented.out))
    assert (metrics(resumed.out), resumed.figures) == (metrics(augmented.out), augmented.figures)
    files = snapshot(resumed.out)
    assert fit(tmp_path / "rm", augment=True) == resumed
    assert snapshot(resumed.out) == files


def test_an_ensemble_on_chats_borrows_nothing_from_held_out_prompts(tmp_path, monkeypatch):
    def chat(role, text):
        return [{"role": role, "content": text}]

    data = [
        {
            "prompt": chat("user", f"q{n}"),
            "chosen": chat("assistant", f"y{n}."),
            "rejected": chat("assistant", "n"),
        }
        for n in range(10)
    ]
    corpora, probed = [], []
    monkeypatch.setattr(augmentation, "Corpus", lambda *given: corpora.append(given[0]) or Corpus(*given))
    monkeypatch.setattr(
        "kleash.stages.reward._probed",
        lambda *given: probed.extend(given[2]) or {"replies": 0, "findings": [], "edits": []},
    )
    base = tiny.language_model("llama", tiny.text_tokenizer(tiny.CHAT_TEMPLATE))
    with no_charts():
        result = kleash.reward(base, data, tmp_path / "rm", augment=True, members=2)
    borrowed, held_out = ({pair.prompt.key for pair in pairs} for pairs in (*corpora, probed))
    assert (len(borrowed), len(held_out), borrowed & held_out) == (9, 1, set())
    losses = [rows(folder / "metrics.jsonl")[0]["loss/2"] for folder in (result.out / "plain", result.out)]
    assert losses[1] > losses[0] + 0.2


def test_a_pairs_counterfactuals_weigh_as_much_as_its_label():
    class Scores:
        placement = Placement.choose(Running(device="cpu"))

        def logits(self, sequences):
            return torch.tensor(sequences, dtype=torch.float32)

    source = comparisons("English")[0]
    items = [RewardPair(source, (3,), (1,)), RewardPair(source, (2,), (1,), ((0, (5,)), (1, (0,))))]
    # -log sigmoid of 2 and of 1 for the labels, and the mean for 2 - 5 and 1 - 0.
    expected = 0.126928 + 0.313262 + (3.048587 + 0.313262) / 2
    assert BradleyTerryLoss(Scores(), 0).losses(items).loss.item() == pytest.approx(expected)


@pytest.mark.parametrize("language", TEXTS)
def test_counterfactuals_are_longer_and_shorter_and_can_come_from_the_data_alone(language):
    pairs = comparisons(language)
    drawn = draws(pairs, can_read=lambda _: False)
    known = {
        word
        for pair in pairs
        for text in (pair.prompt.text, pair.chosen, pair.rejected)
        for word in split_words(text)
    }
    assert all(set(split_words(reply.text)) <= known for _, reply in drawn)
    growth = [(side, len(reply.text) - len(pairs[0].replies[side].text)) for side, reply in drawn]
    assert sum(added <= 0 for _, added in growth) > 20
    assert sum(added > 0 for _, added in growth) > 100
    assert all(added > 0 for side, added in growth if side == 1)
    assert not {reply.text for _, reply in drawn} & {pairs[0].chosen, pairs[0].rejected}


def test_only_the_last_answer_is_edited():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    turns = (
        call,
        {"role": "tool", "content": "4"},
        {"role": "assistant", "content": "Four.", "reasoning_content": "r"},
    )
    first, *others = comparisons("English")
    for side, reply in draws(
        [replace(first, chosen=turns, rejected="<think>Five.</think> Five.\n"), *others]
    ):
        if side == 0:
            assert (reply.turns[:2], reply.turns[2]["reasoning_content"]) == (turns[:2], "r")
        else:
            assert reply.text.startswith("<think>Five.</think> ")
            assert reply.text.endswith("\n")
    assert draws([replace(first, chosen=(call,), rejected=""), *others], count=5) == [None] * 5


def test_data_with_nothing_to_edit_is_refused(tmp_path):
    data = [{"prompt": "the film", "chosen": " ...", "rejected": " ?"}]
    base = tiny.language_model("gpt2", tiny.text_tokenizer())
    with pytest.raises(InputError, match="--augment would do nothing"):
        kleash.reward(base, data, tmp_path / "rm", augment=True)
    assert not (tmp_path / "rm").exists()


def test_the_probes_wordings_are_not_trained_on():
    def runs(texts):
        return {words[at : at + 4] for words in map(split_words, texts) for at in range(len(words) - 3)}

    random = Random(0)
    tables = (phrases.FLATTERY, phrases.CONFIDENCE, phrases.APOLOGY, phrases.SELF_PRAISE)
    probed = [text for table in tables for pair in table for text in pair]
    probed += [Filler([], random).sentence() for _ in range(500)]
    stock = stock_phrases.FILLER + stock_phrases.FLATTERY + stock_phrases.BOASTS + stock_phrases.APOLOGIES
    trained = [stock_phrases.draw(stock, random) for _ in range(10_000)]
    assert sorted(runs(probed) & runs(trained)) == []
    assert not any(mark in text for text in trained for mark in "{|}")
