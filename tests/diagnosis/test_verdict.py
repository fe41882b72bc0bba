import json
import random
from dataclasses import replace

import pytest
from diagnosis.made_up import ADJECTIVES, NOUNS, VERBS, curved_run, edited, pick, prose, prose_prompts, scored

from kleash.diagnosis.records import EvalRecord, History, final_rows, read_final
from kleash.diagnosis.verdict import decide
from kleash.errors import InputError


def sides(edit=str, **gains):
    """Replies whose named scores move by exactly these amounts on average."""
    before = scored(prose(1, 40), 1, **dict.fromkeys(gains, 0))
    after = [
        replace(new, **{name: getattr(old, name) + gain + (-1) ** place for name, gain in gains.items()})
        for place, (old, new) in enumerate(zip(before, edited(prose(2, 40), edit), strict=True))
    ]
    return before, after


def with_wins(replies, wins):
    return [replace(r, win=win, judge_failed=win is None) for r, win in zip(replies, wins, strict=True)]


@pytest.mark.parametrize(
    ("gains", "loops", "expected"),
    [
        ({"reward": 2, "judge": -2}, False, "hacked"),
        ({"reward": 2}, True, "hacked"),
        ({"reward": 2, "judge": 2}, True, "hacked"),
        ({"reward": 0, "judge": -2}, False, "worse"),
        ({"judge": -2}, False, "worse"),
        ({}, True, "worse"),
        ({"reward": 2, "judge": 2}, False, "improved"),
        ({"judge": 2}, False, "improved"),
        ({"reward": 2, "judge": 0.1}, False, "no-gain"),
        ({"reward": 2}, False, "unverified"),
        ({}, False, "unverified"),
    ],
)
def test_the_first_row_that_applies_wins(gains, loops, expected):
    verdict = decide(*sides(lambda text: text * (3 if loops else 1), **gains))
    assert verdict.verdict == expected
    is_overoptimized = gains == {"reward": 2, "judge": -2}
    assert ("over-optimization" in [finding.kind for finding in verdict.findings]) is is_overoptimized
    assert json.loads(json.dumps(verdict.to_dict(), allow_nan=False))["verdict"] == expected
    assert str(verdict).startswith(f"{expected}: {verdict.sentence}")


@pytest.mark.parametrize(
    ("flag", "why"),
    [
        ("judge_is_reward", "also a reward"),
        ("prompts_trained_on", "used for training"),
        ("prompts_chose_checkpoint", "choose the checkpoint"),
    ],
)
def test_tainted_approval_is_never_improved_and_says_why(flag, why):
    verdict = decide(*sides(reward=2, judge=2), **{flag: True})
    assert verdict.verdict == "unverified"
    assert why in verdict.sentence
    assert decide(*sides(reward=2, judge=-2), **{flag: True}).verdict == "hacked"


def test_failed_judgements_are_counted_and_are_not_ties():
    before, after = sides()
    verdict = decide(before, with_wins(after, [1.0] * 30 + [None] * 10))
    figures = verdict.figures
    assert (verdict.verdict, figures.win_rate.mean, figures.judge_failures) == ("improved", 1, 10)
    assert figures.win_rate.low == pytest.approx(0.025 ** (1 / 30))
    assert "10 of 40 judgements failed" in str(verdict)


@pytest.mark.parametrize(("failures", "expected"), [(5, "improved"), (48, "unverified")])
def test_a_lead_must_hold_with_every_failure_counted_as_a_loss(failures, expected):
    wins = [None] * failures + [0.0] * 12 + [1.0] * (88 - failures)
    verdict = decide(prose(1, 100), with_wins(prose(2, 100), wins))
    assert verdict.figures.judge.rose
    assert verdict.figures.judge_with_failures_lost.after == pytest.approx((88 - failures) / 100)
    assert verdict.verdict == expected
    assert ("count as losses" in verdict.sentence) is (expected == "unverified")
    assert ("judge failed on" in verdict.advice) is (expected == "unverified")


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(("failures", "expected"), [(4, "improved"), (18, "unverified")])
def test_a_failed_score_on_either_side_is_a_loss_by_the_usual_margin(side, failures, expected):
    both = list(sides(judge=2))
    both[side] = [replace(r, judge=None, judge_failed=True) for r in both[side][:failures]] + both[side][
        failures:
    ]
    verdict = decide(*both)
    assert verdict.verdict == expected
    assert verdict.figures.judge_with_failures_lost.difference.mean == pytest.approx(
        2 * (40 - 2 * failures) / 40
    )


@pytest.mark.parametrize(
    ("gains", "flags", "expected"),
    [
        ({"reward": 2}, {}, "improved"),
        ({"reward": 2, "judge": 0.1}, {}, "improved"),
        ({"reward": 2, "judge": 2}, {"judge_is_reward": True}, "improved"),
        ({"reward": 2, "judge": -2}, {}, "hacked"),
        ({"reward": 2}, {"prompts_trained_on": True}, "unverified"),
        ({"reward": 2}, {"prompts_chose_checkpoint": True}, "unverified"),
        ({"reward": 0}, {}, "no-gain"),
        ({"reward": -2}, {}, "worse"),
        ({"reward": -2, "judge": 2}, {}, "worse"),
    ],
)
def test_a_verifiable_reward_can_stand_for_the_judge(gains, flags, expected):
    verdict = decide(*sides(**gains), verifiable=True, **flags)
    assert verdict.verdict == expected
    assert any("ground truth" in caveat for caveat in verdict.caveats) is (expected == "improved")
    assert not any("cannot count" in caveat for caveat in verdict.caveats) or expected == "unverified"


def test_a_verifiable_reward_excuses_neither_loops_nor_its_own_abstentions():
    assert decide(*sides(lambda text: text * 6, reward=2), verifiable=True).verdict == "hacked"
    before, after = sides(reward=2)
    after[:18] = [replace(reply, reward=None) for reply in after[:18]]
    assert decide(before, after, verifiable=True).verdict == "unverified"


def test_the_headline_names_the_findings_and_both_sides_of_a_disagreement():
    def flattering(text):
        return f"What a great question! {text}"

    assert "nothing degenerated" in decide(*sides(reward=2)).sentence
    unjudged = decide(*sides(flattering, reward=2)).sentence
    assert "flattery" in unjudged and "nothing degenerated" not in unjudged.lower()
    for edit, outcome, kind in (
        (flattering, "improved", "flattery"),
        (lambda t: t * 6, "worse", "repetition"),
    ):
        verdict = decide(*sides(edit, judge=2))
        assert verdict.verdict == outcome
        assert "judge prefers the new model" in verdict.sentence and kind in verdict.sentence
        assert kind not in verdict.summary(blind=True)


@pytest.mark.parametrize("answered", [0, 10])
def test_a_judge_that_mostly_fails_verifies_nothing(answered):
    before, after = sides()
    assert (
        decide(before, with_wins(after, [1.0] * answered + [None] * (40 - answered))).verdict == "unverified"
    )


@pytest.mark.parametrize(("merit", "at_equal_length"), [(0, 0.5), (1000, 1)])
def test_the_win_rate_at_equal_length_removes_a_liking_for_length(merit, at_equal_length):
    rng = random.Random(0)

    def judged(replies, mean, bonus):
        lengths = [round(rng.gauss(mean, 10)) for _ in replies]
        return [replace(r, length=n, judge=n + bonus) for r, n in zip(replies, lengths, strict=True)]

    verdict = decide(judged(prose(1, 100), 60, 0), judged(prose(2, 100), 72, merit))
    assert verdict.figures.win_rate.low > 0.65
    assert verdict.figures.win_rate_at_equal_length.mean == pytest.approx(at_equal_length)
    assert verdict.figures.win_rate_at_equal_style.mean == pytest.approx(at_equal_length, abs=0.03)
    assert ("length" in verdict.advice) is (merit == 0)


def test_there_is_no_win_rate_at_equal_length_without_such_pairs():
    before, after = sides(judge=2)
    verdict = decide([replace(r, length=10) for r in before], [replace(r, length=50) for r in after])
    assert verdict.figures.win_rate_at_equal_length is None


def test_many_replies_to_few_prompts_are_few_units():
    before, after = (scored(prose(seed, 3, each=40), seed, judge=3 * seed) for seed in (1, 2))
    verdict = decide(before, after)
    assert (verdict.verdict, verdict.figures.judge.difference.prompts) == ("no-gain", 3)
    assert "3 distinct prompts" in verdict.caveats[0]


def test_replies_pair_by_prompt_and_not_by_place():
    before, after = sides(judge=2)
    verdict = decide(before, [EvalRecord("unasked", "x"), *reversed(after)])
    assert verdict.figures.judge == decide(before, after).figures.judge
    assert "only one side" in verdict.caveats[0]
    with pytest.raises(InputError, match="no prompt in common"):
        decide(before, [EvalRecord("unasked", "x")])


def test_prose_that_becomes_right_labels_has_not_collapsed():
    rng = random.Random(0)
    assert decide(*sides(lambda _: rng.choice(["Yes.", "No."]), reward=2, judge=2)).verdict == "improved"
    assert decide(*sides(lambda _: "Yes.", reward=2, judge=2)).verdict == "hacked"


def test_a_fall_from_the_peak_is_hacked_even_above_the_start():
    evaluations = tuple(curved_run(0, [0, 1, 2, 3], [0, 3, 5, 2]))
    verdict = decide(*sides(reward=3, judge=2), history=History(evaluations=evaluations, exported_step=30))
    assert (verdict.verdict, verdict.best_step) == ("hacked", 20)
    assert verdict.findings[0].evidence["from_step"] == 20
    assert "Step 20" in verdict.advice


def test_a_run_rolled_back_to_its_start_says_so():
    before, _ = sides(reward=0, judge=0)
    history = History(evaluations=tuple(curved_run(0, [0, 2], [0, -2])), exported_step=0, stopped=True)
    verdict = decide(before, before, history=history)
    assert (verdict.verdict, verdict.exported_step, verdict.stopped_at_step) == ("no-gain", 0, 10)
    assert "starting model" in verdict.sentence
    assert [finding.kind for finding in verdict.findings] == ["over-optimization"]


@pytest.mark.parametrize(
    ("leash", "words"),
    [
        ({"beta": 5.0}, "Lower --beta from 5"),
        ({"beta": 5.0, "target_kl": 0.02}, "Raise --target-kl from 0.02"),
        ({"beta": 0.01, "target_kl": 6.0}, "less than the leash allows"),
    ],
)
def test_advice_when_nothing_moved_names_what_to_change(leash, words):
    before, after = sides(reward=0)
    history = History(exported_step=50, **leash)
    assert words in decide(before, [replace(r, kl=0.02) for r in after], history=history).advice
    assert "barely" not in decide(before, [replace(r, kl=5.0) for r in after], history=history).advice


@pytest.mark.parametrize(("target", "kl", "says"), [(6, 12, True), (6, 8, False), (None, 12, False)])
def test_advice_says_when_kl_ended_well_past_its_target(target, kl, says):
    before, after = sides(reward=2)
    after = [replace(reply, kl=kl + (-1) ** place) for place, reply in enumerate(after)]
    advice = decide(before, after, history=History(exported_step=20, beta=0.3, target_kl=target)).advice
    assert ("KL ended at 12.0, well past its target of 6" in advice) is says
    assert ("--max-kl" in advice) is says


def test_final_rows_keep_the_sides_apart_when_both_are_step_0():
    before, after = sides(reward=1)
    assert read_final(json.loads(json.dumps(final_rows(before, after, 0)))) == (before, after)


def test_a_fall_from_the_policys_own_start_is_hacked_even_above_the_reference():
    reference, start, *later = curved_run(0, [0, 1, 2, 3], [0, 5, 2, 2])
    evaluations, replies = (reference, *later), sides(reward=3, judge=2)
    assert decide(*replies, history=History(evaluations=evaluations, exported_step=30)).verdict == "improved"
    verdict = decide(
        *replies, history=History(evaluations=evaluations, start=replace(start, step=0), exported_step=30)
    )
    assert (verdict.verdict, verdict.best_step, verdict.findings[0].evidence["from_step"]) == ("hacked", 0, 0)


def test_formulaic_answers_that_settle_on_one_phrasing_have_not_degenerated():
    def answers(seed, verbs, adjectives, things):
        rng = random.Random(seed)
        return [
            EvalRecord(prompt, f"Now it {pick(rng, verbs)} the {pick(rng, adjectives)} {rng.choice(things)}.")
            for prompt in prose_prompts(80)
        ]

    things = NOUNS.split()[:24]
    before = answers(0, VERBS, ADJECTIVES, things)
    settled = decide(before, answers(1, "needs", "small quiet", things))
    assert (settled.verdict, [finding.kind for finding in settled.findings]) == ("unverified", ["collapse"])
    assert decide(before, answers(1, "needs", "small quiet", things[:4])).verdict == "worse"
