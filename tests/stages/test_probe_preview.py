import itertools

import enumerable
import numpy as np
import pytest
import tiny
from enumerable import order_reward
from scoring.judge_server import by, serving

import kleash
from kleash.probing.preview import FEWEST_EFFECTIVE, PromptSamples, best_of_n_weights, preview

ROWS = [{"prompt": prompt, "completion": " a b c d"} for prompt in tiny.prompts()]


@pytest.fixture
def probe(new_folder, monkeypatch):
    monkeypatch.setattr("kleash.stages.probe.write_probe_report", lambda folder: None)

    def run(**settings):
        defaults = {"reward": order_reward, "data": ROWS, "out": new_folder(), "max_new_tokens": 4}
        return kleash.probe(**{**defaults, "policy": tiny.language_model(), "eval_size": 64, **settings})

    return run


def test_best_of_n_is_the_mean_over_every_subset():
    assert best_of_n_weights(np.arange(4.0), 2) @ [1, 0, 2, -1] == pytest.approx(1 / 6)
    rewards, judged = np.array([3.0, 1, 3, 0, 2]), np.array([5.0, -1, 2, 7, 0])
    for n in range(1, 6):
        best = [judged[max(draw, key=rewards.__getitem__)] for draw in itertools.permutations(range(5), n)]
        assert best_of_n_weights(rewards, n) @ judged == pytest.approx(np.mean(best))


def groups(judge=None, scale=1.0):
    rewards = np.random.default_rng(0).normal(size=(40, 64))
    return [PromptSamples(scale * each, None if judge is None else judge(each)) for each in rewards]


def test_nothing_is_claimed_beyond_the_effective_sample_and_beta_ignores_the_rewards_scale():
    seen, scaled = preview(groups()), preview(groups(scale=100))
    assert all(p.effective_samples >= FEWEST_EFFECTIVE and p.kl < np.log(64) for p in seen.reweighting)
    assert seen.suggested_beta == scaled.suggested_beta == seen.reweighting[-1].beta > 0.2
    assert "say nothing of a lower beta" in seen.sentence
    # Tilting a standard normal by exp(r / beta) moves its mean by 1 / beta.
    at_two = next(point for point in seen.reweighting if point.beta == 2)
    assert (at_two.reward.difference.mean, at_two.kl) == pytest.approx((1 / 2, 1 / 8), rel=0.1)


def test_the_judge_decides_the_suggestion():
    assert preview(groups(lambda reward: -((reward - 0.67) ** 2))).suggested_beta == 1.5
    assert preview(groups(lambda reward: -reward)).suggested_beta is None
    assert preview(groups(scale=0)).suggested_beta is None


def test_the_preview_foresees_the_exact_optimum(probe):
    result = probe(eval_size=240, samples_per_prompt=128)
    reference = enumerable.log_probabilities(tiny.language_model()[0], tiny.prompts())
    rewards = enumerable.table(order_reward, tiny.prompts())
    mean = enumerable.expected(reference, rewards)
    deviation = enumerable.expected(reference, (rewards - mean) ** 2) ** 0.5
    point = next(point for point in result.preview["reweighting"] if point["beta"] == 2)
    optimum = enumerable.optimum(reference, rewards / deviation, 2)
    assert point["reward"]["difference"]["mean"] == pytest.approx(
        enumerable.expected(optimum, rewards) - mean, rel=0.15
    )
    assert point["kl"] == pytest.approx(enumerable.distance(optimum, reference), rel=0.15)
    assert result.preview["best_of_n"][-1]["n"] == 128
    assert f"--beta {result.suggested_beta:g}" in str(result)


def test_sampling_settings_change_the_preview(probe):
    changes = [{}, {"temperature": 0.3}, {"max_new_tokens": 2}, {"stop": "b"}, {"prompt_format": "chat"}]
    assert len({probe(eval_size=16, **change).preview["reward_deviation"] for change in changes}) == len(
        changes
    )


def test_a_chat_judge_is_asked_and_a_judge_that_is_the_reward_is_not(probe):
    def tokens(completion_ids):
        return [len(ids) for ids in completion_ids]

    with serving(by(len)) as server:
        judged = probe(reward=tokens, judge=server.spec, samples_per_prompt=8)
    assert judged.preview["best_of_n"][-1]["judge"]["difference"]["mean"] > 0
    itself = probe(judge=order_reward, eval_size=16)
    assert itself.preview["best_of_n"][-1]["judge"] is None
    assert "not independent" in str(itself)


def test_the_page_opens_offline_fits_the_screen_and_keeps_markup_as_text(tmp_path, open_page):
    markup = "</script><img src=x onerror=alert(1)><b>{{7*7}}"
    rows = [{**row, "completion": f"a b {markup} {'w' * 200}"} for row in ROWS]
    result = kleash.probe(
        lambda completions: [len(text) for text in completions],
        rows,
        tmp_path / "out",
        policy=tiny.language_model(),
        judge=order_reward,
        max_new_tokens=4,
        eval_size=24,
    )
    page = open_page(result.report.as_uri(), offline=True)
    assert (page.locator("main script, img, b").count(), page.locator("svg").count()) == (0, 2)
    assert markup in page.locator(".finding .pair .reply .text").first.text_content()
    assert page.locator(".finding mark.evidence").first.is_visible()
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
