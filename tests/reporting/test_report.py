import json
from pathlib import Path

import matplotlib as mpl
import pytest
from diagnosis.made_up import curved_run, edited, prose
from reporting.folders import write_audit, write_ppo, write_run

from kleash.cli import main
from kleash.diagnosis.records import EvalRecord, evaluation_rows
from kleash.errors import InputError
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
    [shown] = side_by_side([EvalRecord("p", "old")], [new])
    assert [(s.text, s.shade) for s in shown.after.spans] == [("a b", 0), (" c", 3), (" d", -3)]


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
