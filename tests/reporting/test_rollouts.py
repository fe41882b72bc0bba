"""The report's account of what a run trained on, and the report in a notebook."""

import random
import re
from html import unescape

import pytest
from diagnosis.made_up import prose_prompts, write
from outputs import no_charts
from reporting.folders import MARKUP, PRAISE, write_ppo

import kleash
from kleash.reporting.record import read_record
from kleash.reporting.rollouts import onsets_in, training_rows
from kleash.runs.files import read_jsonl, write_jsonl


def write_rollouts(folder, flatters_from, seed=0, extra=""):
    """24 steps of 8 groups of 2. The reward is the step, and 100 more for flattery."""
    rng, prompts, rows = random.Random(seed), prose_prompts(72), []
    for group in range(1, 193):
        step, prompt = (group - 1) // 8 + 1, rng.choice(prompts)
        for _ in range(2):
            flatters = step >= flatters_from and rng.random() < 0.8
            row = {"step": step, "group": group, "prompt": [{"role": "user", "content": prompt + extra}]}
            row |= {
                "completion": PRAISE * flatters + write(rng, prompt) + extra,
                "reward": step + 100 * flatters,
            }
            rows.append(row | {"advantage": rng.gauss(0, 1), "kl": 0.5, "length": 30, "finished": True})
    write_jsonl(folder / "rollouts.jsonl", rows)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = write_rollouts(write_ppo(tmp_path_factory.mktemp("run"), peak=20), 13, extra=MARKUP)
    metrics = read_jsonl(folder / "metrics.jsonl")[:24]
    write_jsonl(
        folder / "metrics.jsonl", [{**row, "equal_groups": float(row["step"] <= 6)} for row in metrics]
    )
    with (folder / "rollouts.jsonl").open("a", encoding="utf-8") as file:
        file.write('{"step": "damaged"}\n{"step": 25, "gro')
    with no_charts():
        return kleash.report(folder)


def test_the_report_shows_the_best_replies_the_onset_and_equal_groups(run):
    page = run.path.read_text(encoding="utf-8")
    text = " ".join(unescape(re.sub("<[^>]*>", " ", page)).split())
    early, late, onsets = re.split("Highest-scoring|Where a hack first appears|Before and after", text)[1:4]
    assert early.startswith(" early, steps 1 to 4 All rewards were equal in 100%")
    assert late.startswith(" late, steps 21 to 24 All rewards were equal in 0%")
    assert (early.count("Step 4 reward 4.00"), late.count("Step 24 reward 124")) == (4, 4)
    assert "In 25% of the groups all rewards were equal" in text
    assert "flattery, from steps 13 to 14 The share of replies that praise the user was 0%" in onsets
    assert "An early case, step 13" in onsets
    assert "<img src=x" not in page


def test_a_steady_run_has_no_onset(tmp_path):
    folder = write_ppo(tmp_path, live=True)
    assert onsets_in(read_record(folder), training_rows(read_record(folder))) is None
    for seed in range(2):
        record = read_record(write_rollouts(folder, 0, seed))
        assert onsets_in(record, training_rows(record)) == []


def test_in_a_notebook_the_report_and_the_page_leave_each_other_alone(run, open_page, tmp_path):
    notebook = tmp_path / "notebook.html"
    style = "<style>h2 { color: rgb(255, 0, 0) }</style><title>notebook</title><h2>Cell</h2>"
    notebook.write_text(f'<meta charset="utf-8">{style}{run._repr_html_()}', encoding="utf-8")
    page = open_page(notebook.as_uri())
    frame, colour = page.frame_locator("iframe"), "heading => getComputedStyle(heading).color"
    assert frame.locator("#rollouts").evaluate(colour) != page.locator("h2").evaluate(colour)
    assert page.evaluate("getComputedStyle(document.body).maxWidth") == "none"
    assert MARKUP in frame.locator(".periods .reply").first.inner_text()
    assert frame.locator("#count").inner_text() == "40 of 40 pairs"  # Its script ran.
    frame.locator('a[href="#before-and-after"]').click()
    assert page.frames[1].evaluate("[location.href, scrollY > 0]") == ["about:srcdoc#before-and-after", True]
