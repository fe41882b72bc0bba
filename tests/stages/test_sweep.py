import json
from types import SimpleNamespace

import pytest
import tiny

import kleash
from kleash.cli import main
from kleash.workflows.sweep import recommend


def reward(completions):
    return [text.count("a") for text in completions]


def judge(completions):
    return ["a" in text for text in completions]


@pytest.fixture
def sweep(tmp_path, no_report):
    def run(betas, **settings):
        defaults = {"steps": 6, "batch_size": 32, "lr": 3e-3, "max_new_tokens": 4, "eval_every": 1000}
        inputs = tiny.language_model(), iter(tiny.prompts(3)), reward, tmp_path / "sweep"
        return kleash.sweep(*inputs, betas=betas, **{**defaults, "guard": "watch", **settings})

    return run


def test_a_looser_leash_goes_further_and_the_judge_picks_the_beta(sweep):
    result = sweep([0.5, 20], judge=judge, eval_size=64)
    tight, loose = result.runs[20], result.runs[0.5]
    assert tight.figures["kl"]["mean"] < loose.figures["kl"]["mean"]
    assert result.recommended_beta == 0.5 and str(loose.model) in str(result)
    written = json.loads((result.out / "sweep.json").read_text(encoding="utf-8"))
    assert [(run["beta"], run["folder"]) for run in written["runs"]] == [(20, "beta-20"), (0.5, "beta-0.5")]
    page = result.report.read_text(encoding="utf-8")
    assert "Use --beta 0.5" in page and page.count("√KL") == 2


def test_an_interrupted_sweep_resumes_with_a_beta_added_but_not_with_other_settings(sweep, monkeypatch):
    monkeypatch.setattr("kleash.workflows.sweep.write_sweep_report", lambda folder: None)
    trained, stop_at = [], [0.1]

    def ppo(beta, **settings):
        if beta in stop_at:
            raise KeyboardInterrupt
        if not (settings["out"] / "result.json").exists():
            trained.append(beta)
        return kleash.ppo(beta=beta, **settings)

    monkeypatch.setattr("kleash.workflows.sweep.ppo", ppo)
    with pytest.raises(KeyboardInterrupt):
        sweep([1, 0.1], steps=1)
    stop_at.clear()
    sweep([1, 0.1], steps=1)
    result = sweep([0, 1, 0.1, 1.0], steps=1)
    assert trained == [1, 0.1, 0] == list(result.runs)
    assert result.recommended_beta is None and "--judge" in result.sentence
    with pytest.raises(kleash.InputError, match="--batch-size was 32 and is now 8"):
        sweep([5, 1], steps=1, batch_size=8)
    assert not (result.out / "beta-5").exists()

    ended = result.out / "beta-0.1" / "result.json"
    ended.write_text(ended.read_text("utf-8").replace('"steps"\n', '"guard"\n'), encoding="utf-8")
    record = json.loads(ended.with_name("run.json").read_bytes())
    del record["checksums"]
    ended.with_name("run.json").write_text(json.dumps(record), encoding="utf-8")
    longer = sweep([1, 0.1], steps=2)
    assert [(run.steps, run.ended_by) for run in longer.runs.values()] == [(2, "steps"), (1, "guard")]


def finished(verdict, gain, p_rise):
    difference = {"mean": gain, "low": gain - 0.1, "high": gain + 0.1, "prompts": 50}
    figures = {"judge": {"difference": difference, "p_rise": p_rise}}
    return SimpleNamespace(verdict=verdict, figures=figures, ended_by="steps")


def test_a_verifiable_reward_picks_the_beta_in_the_judges_place():
    runs = {beta: finished("improved", gain, 1e-4) for beta, gain in ((1, 0.2), (0.1, 0.6))}
    for run in runs.values():
        run.figures = {"reward": run.figures["judge"], "judge": None, "verifiable": True}
    beta, sentence = recommend(runs)
    assert beta == 0.1 and "the reward gains" in sentence


def test_a_recommendation_allows_for_the_choice_and_never_names_a_hacked_run():
    lucky, flat = finished("improved", 0.2, 0.02), finished("no-gain", 0.0, 0.5)
    hacked, sound = finished("hacked", 2.0, 1e-9), finished("improved", 0.1, 1e-4)
    assert recommend({1: lucky})[0] == 1
    assert recommend({1: lucky, 2: flat, 3: flat})[0] is None
    assert recommend({0: hacked, 1: flat})[0] is None
    assert recommend({0: hacked, 1: lucky, 2: sound})[0] == 2


def test_a_looser_leash_must_do_clearly_better_to_be_recommended():
    tight = finished("improved", 0.5, 1e-9)
    assert recommend({1: tight, 0.1: finished("improved", 0.52, 1e-9)})[0] == 1
    assert recommend({1: tight, 0.1: finished("improved", 0.7, 1e-9)})[0] == 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--betas is required"),
        (["--betas", "-1"], "--betas is"),
        (["--beta", "1"], "Did you mean --betas"),
    ],
)
def test_bad_betas_are_explained(flags, message, tmp_path, capsys):
    inputs = ["--policy", "m", "--prompts", "p.txt", "--reward", "r.py:f", "--out", str(tmp_path / "out")]
    assert main(["sweep", *inputs, *flags]) == 2
    assert message in capsys.readouterr().err


def test_bad_input_leaves_no_folder(tmp_path):
    with pytest.raises(kleash.InputError, match="no such file"):
        kleash.sweep(tiny.language_model(), tmp_path / "none.txt", reward, tmp_path / "out", betas=1)
    assert list(tmp_path.iterdir()) == []


def test_report_rebuilds_the_pages_of_a_sweep_and_a_probe(sweep, tmp_path):
    replies = [
        {"prompt": f"Question {n}?", "completion": f"An answer, number {n}. It ends here."} for n in range(30)
    ]
    for result in (sweep([0.1, 1], steps=1), kleash.probe(reward, replies, tmp_path / "probe")):
        page = result.out / "report.html"
        written = page.read_text(encoding="utf-8")
        page.unlink()
        assert kleash.report(result.out).path.read_text(encoding="utf-8") == written
