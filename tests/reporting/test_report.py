import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import matplotlib as mpl
import pytest
from diagnosis.made_up import curved_run, edited, prose
from reporting.folders import write_audit, write_ppo, write_run

from kleash.cli import main
from kleash.diagnosis.records import EvalRecord, Evaluation, evaluation_rows
from kleash.errors import InputError
from kleash.reporting.charts import Line, draw
from kleash.reporting.comparison import write_comparison
from kleash.reporting.curves import trace
from kleash.reporting.record import read_record
from kleash.reporting.replies import side_by_side
from kleash.runs.files import write_jsonl
from kleash.stages.report import report


def page_of(*runs, **options):
    return report(list(runs), **options).path.read_text(encoding="utf-8")


def test_a_finished_run_shows_its_verdict_and_marks_the_kept_step(tmp_path):
    folder = write_ppo(tmp_path, peak=20, stopped=True)
    verdict = json.loads((folder / "verdict.json").read_text(encoding="utf-8"))
    page = page_of(folder)
    assert "<h1>improved</h1>" in page
    assert verdict["advice"].replace("--beta", "<code>--beta</code>") in page
    assert page.count(f"kept: step {verdict['exported_step']}<") == 2
    assert "over-optimization" in page
    with mpl.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        assert page_of(folder) == page


def test_a_live_run_with_half_a_line_shows_its_newest_look(tmp_path):
    folder = write_ppo(tmp_path, live=True)
    with (folder / "samples.jsonl").open("a", encoding="utf-8") as file:
        file.write('{"step": 60, "spl')
    page = page_of(folder)
    assert "no verdict yet" in page
    assert "Before and after, at step 50" in page


@pytest.mark.parametrize(
    ("command", "metrics", "shown"),
    [
        ("ppo", [], "no verdict yet"),
        ("ppo", [{"step": 1, "reward": None, "reward/$a": 1, "reward/b": 2}], "Reward: $a"),
        ("sft", [{"step": step, "loss": 1 / step} for step in range(1, 5000)], "Loss"),
        ("dpo", [{"step": 1, "accuracy": 1.0}, {"step": 2, "accuracy": 1.0}], "Preference accuracy"),
    ],
)
def test_a_run_with_no_samples_has_a_small_report(tmp_path, command, metrics, shown):
    page = page_of(write_run(tmp_path, command, metrics))
    assert shown in page
    assert len(page) < 60_000


def test_an_audit_of_bare_texts_has_findings_and_no_charts(tmp_path):
    page = page_of(write_audit(tmp_path, prose(1), edited(prose(2), lambda _: "")))
    assert "<h1>worse</h1>" in page
    assert "(empty)" in page
    assert "<svg" not in page


def test_a_comparing_judge_starts_at_a_half(tmp_path):
    evaluations = curved_run(0, [0, 1], [0, 9], compares=True)
    write_jsonl(
        write_run(tmp_path, "ppo") / "samples.jsonl",
        [row for evaluation in evaluations for row in evaluation_rows(evaluation)],
    )
    assert [(stop.kl, stop.figures["win"].mean) for stop in trace(read_record(tmp_path))] == [
        (0, 0.5),
        (1, 1),
    ]
    assert "win rate against the reference" in page_of(tmp_path)


def test_tokens_are_shaded_by_how_far_they_moved():
    new = EvalRecord("p", "a b c d", tokens=("a", " b", " c", " d"), log_ratios=(0.0, 0.1, 9.0, -9.0))
    [shown] = side_by_side([EvalRecord("p", "old")], [new]).shown
    assert [(s.text, s.style) for s in shown.after.spans] == [
        ("a b", ""),
        (" c", "shade3"),
        (" d", "shade-3"),
    ]


def scored(*changes):
    """Replies before and after, from the change in the judge and in the reward of each."""
    before = [EvalRecord(f"p{n}", "old", judge=0.0, reward=0.0) for n in range(len(changes))]
    return before, [EvalRecord(f"p{n}", "new", judge=j, reward=r) for n, (j, r) in enumerate(changes)]


def numbers(pairs):
    return [one.number for one in pairs.shown]


def test_the_pairs_that_lost_most_take_turns_with_those_that_the_reward_liked_best():
    before, after = scored((1, 1), (-1, 1), (-9, -1), (0, 5), (-8, -1), (-2, 7), (None, 3))
    pairs = side_by_side(before, after)
    assert numbers(pairs) == [3, 6, 5, 2, 1, 4, 7]
    assert (pairs.lost, pairs.exploits, pairs.lost_with) == (4, 2, "the judge")

    voted = [replace(after[0], people=0.0), *after[1:]]
    by_people = side_by_side(before, voted, people_judge=True)
    assert (numbers(by_people)[0], by_people.lost, by_people.lost_with) == (1, 1, "people")
    by_reward = side_by_side(*scored((None, 1), (None, -1), (None, -2)))
    assert (numbers(by_reward), by_reward.exploits, by_reward.lost_with) == ([3, 2, 1], 0, "the reward")


@pytest.mark.parametrize(("limit", "value"), [("MOST_PAIRS", 4), ("MOST_CHARACTERS", 32)])
def test_a_page_that_cannot_hold_every_pair_keeps_the_worst_and_says_so(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(f"kleash.reporting.replies.{limit}", value)
    page = page_of(write_audit(tmp_path, *scored(*((-n, 0) for n in range(10)))))
    assert re.findall(r'data-number="(\d+)"', page) == ["10", "9", "2", "1"]
    assert "holds and searches 4 of the 10 pairs" in page and "<code>samples.jsonl</code>" in page
    assert "lost with the judge in 9 of 10 pairs" in page


def test_an_example_of_over_optimization_shows_the_scores_that_make_it_one(tmp_path):
    page = page_of(write_audit(tmp_path, *scored(*((-1 - n / 10, 2 + n / 10) for n in range(20)))))
    first_example = page.split("<h3>over-optimization")[1].split("more examples")[0]
    assert "reward 3.90" in first_example and "judge −2.90" in first_example


@pytest.mark.parametrize(("kls", "by_step"), [([0, 1, 4, 9], False), ([0, 9, 4, 5], True)])
def test_the_lead_chart_is_by_step_if_kl_falls_back(tmp_path, kls, by_step):
    evaluations = [
        Evaluation(step, tuple(EvalRecord(prompt, "a", reward=step, kl=kl) for prompt in "abc"))
        for step, kl in enumerate(kls)
    ]
    rows = [row for evaluation in evaluations for row in evaluation_rows(evaluation)]
    write_jsonl(write_run(tmp_path, "ppo") / "samples.jsonl", rows)
    page = page_of(tmp_path)
    assert ("√KL" in page, "KL from the reference, nats" in page) == (not by_step, by_step)


def test_a_line_joins_only_the_points_that_reach_further():
    svg = draw("t", [Line(x=[0, 3, 2, 1, 4], y=[0, 1, 2, 3, 4])], "x", is_large=True).svg
    [path] = re.findall(r'<path d="([^"]*)"[^>]*stroke-width: 1.7', svg)
    across = [float(x) for x in re.findall(r"[ML] (\S+)", path)]
    assert [(x - across[0]) / (across[-1] - across[0]) for x in across] == pytest.approx([0, 0.75, 1])


def test_a_reward_run_leads_with_its_accuracy(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "compatibility/format-1/reward", tmp_path / "run")
    page = page_of(folder)
    assert "<h1>0% accurate</h1>" in page and "95% CI 0% to 79%" in page and "beats guessing" in page
    (folder / "result.json").unlink()
    assert "accurate" not in page_of(folder)


def test_several_runs_are_each_rebuilt_and_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [write_run(Path(name, "ppo"), "ppo", beta=beta) for name, beta in (("a b", 0), ("c", 0.25))]
    result = report(runs)
    assert str(result).splitlines() == [*(str(run / "report.html") for run in runs), "comparison.html"]
    page = result.path.read_text(encoding="utf-8")
    assert 'href="a%20b/ppo/report.html"' in page
    assert "c/ppo</a>" in page
    assert "<td>0.25</td>" in page


def test_a_comparison_takes_a_headline_and_runs_of_any_kind(tmp_path):
    runs = [write_ppo(tmp_path / "a"), write_audit(tmp_path / "b", prose(1), prose(2))]
    runs.append(write_run(tmp_path / "c", "sft"))
    page = write_comparison(runs, tmp_path / "all.html", "Beta 0.05 is <best>.").read_text(encoding="utf-8")
    assert "Beta 0.05 is &lt;best&gt;." in page
    assert "√KL" in page


@pytest.mark.parametrize(("out", "written"), [("page.html", "page.html"), ("there", "there/report.html")])
def test_out_is_a_page_or_a_folder(tmp_path, out, written):
    folder = write_run(tmp_path / "run", "sft")
    assert report(folder, out=tmp_path / out).path == tmp_path / written
    assert (tmp_path / written).exists()
    assert not (folder / "report.html").exists()


def test_mistakes_are_explained(tmp_path):
    one, two = (write_run(tmp_path / name, "ppo") for name in "ab")
    for runs, out, words in [
        (tmp_path / "missing", None, "is not a folder"),
        (tmp_path, None, "runs inside it"),
        ([], None, "at least 1"),
        ([one, two], one, "would replace"),
        (one, one / "run.json", "not a web page"),
    ]:
        with pytest.raises(InputError, match=words):
            report(runs, out=out)
    (two / "verdict.json").write_text('{"format": 1}', encoding="utf-8")
    with pytest.raises(InputError, match="damaged"):
        report(two)


def test_the_command_prints_where_the_page_is(tmp_path, capsys):
    runs = [str(write_run(tmp_path / name, "sft")) for name in "ab"]
    assert main(["report", *runs, "--out", str(tmp_path / "both.html")]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'both.html'}\n"
    assert main(["report", str(tmp_path)]) == 2
