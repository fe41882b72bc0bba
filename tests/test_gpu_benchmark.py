"""`make test-gpu` and the trace, as far as a CPU can take them."""

import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import results
from benchmarks.gpu import __main__ as command
from benchmarks.gpu import jobs, shapes
from benchmarks.gpu.summary import summary
from benchmarks.gpu.trace import trace
from benchmarks.launch import started, succeeds
from benchmarks.results import Result
from benchmarks.workers.__main__ import measure


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shapes.save("tiny", folder / "tiny")
    return folder


@pytest.mark.parametrize(
    ("name", "parameters"), [("0.5B", 494_032_768), ("1.5B", 1_543_714_304), ("8B", 8_030_261_248)]
)
def test_shapes_have_the_published_sizes(name, parameters):
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(shapes.config_of(name)).num_parameters() == parameters


def test_a_random_model_opens_whole_and_a_prompt_has_the_length_it_should(models):
    network, report = AutoModelForCausalLM.from_pretrained(models / "tiny", output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(models / "tiny")
    assert not any(report.values())
    assert (network.dtype, len(tokenizer)) == (torch.bfloat16, network.config.vocab_size)
    assert {len(tokenizer(row["prompt"])["input_ids"]) for row in jobs.prompts(9, 0)} == {jobs.PROMPT_TOKENS}


def test_results_are_written_as_they_come_and_a_failure_costs_only_its_own(models, tmp_path, monkeypatch):
    def in_this_process(job, inputs, python, logs, timeout):
        command.log_of(job, logs).write_text("warning: The results are right, but slower.", encoding="utf-8")
        seen.append((tmp_path / "summary.md").read_text(encoding="utf-8"))
        if job.case == jobs.SAMPLER.case and job.side == "kleash":
            return None
        if job.case == jobs.UPDATE.case:
            session.began -= session.seconds
        return Result(job, "", **measure(job, inputs, tmp_path / "run"))

    monkeypatch.setattr(command, "launch", in_this_process)
    monkeypatch.setattr(jobs, "PROMPT_TOKENS", 4)
    session, seen = command.Session("a CPU", tmp_path, 10**4, time.monotonic()), []
    planned = [jobs.SAMPLER, jobs.GENERATE, jobs.UPDATE, replace(jobs.UPDATE, name="late")]
    command.run(session, list(map(jobs.rehearsed, planned)), models, with_tests=False)

    stored = results.read(tmp_path / "results.jsonl")
    assert [one.job.title for one in stored] == [jobs.GENERATE.title, jobs.UPDATE.title]
    assert "| 1.5B sampling | transformers |" in seen[2]
    assert session.has_failed
    assert f"{jobs.SAMPLER.title}: it failed" in session.summary
    assert f"{jobs.UPDATE.title}: warning: The results are right" in session.summary
    assert "late: not run, since time ran out" in session.summary


def test_the_targets_are_worked_out_from_the_last_step():
    def result(job, peak=0, **last):
        return Result(replace(job, device="cuda"), "", 0, peak, False, {}, [{**last, "seconds": 99}, last])

    text = summary(
        "a card",
        [
            result(jobs.RATE, seconds=1, flops=8e14),
            result(jobs.SAMPLER, seconds=2, generated=6000, phases={"sampling": 2}),
            result(jobs.GENERATE, seconds=6, generated=3000, phases={"sampling": 6}),
            result(
                jobs.UPDATE, seconds=9, generated=1, phases={"sampling": 4, "update": 5}, update_flops=1e15
            ),
        ],
        [],
    )
    for cells in ("| 6.00 times | yes |", "| 25.0% | no |", "24 GB | not measured |"):
        assert cells in text


def test_a_job_that_hangs_is_ended_with_the_server_that_it_started(tmp_path, capsys):
    log = tmp_path / "log"
    with started(["sh", "-c", "sleep 600 & wait"], log) as job:
        while not (servers := job.children()):
            time.sleep(0.01)
        assert not succeeds(job, log, timeout=0)
    assert "stopped after 0 seconds" in capsys.readouterr().err
    assert all(not one.is_running() or one.status() == psutil.STATUS_ZOMBIE for one in (job, *servers))


def test_with_no_gpu_it_says_so_and_does_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path / "out")])
    command.main()
    assert "Skipped: torch sees no GPU" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()


@pytest.mark.long
def test_every_job_runs_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(command.os, "environ", dict(command.os.environ))
    folders = ["--out", str(tmp_path), "--models", str(tmp_path / "models")]
    monkeypatch.setattr(sys, "argv", ["", "--device", "cpu", "--minutes", "60", *folders])
    command.main()
    titles = [one.job.title for one in results.read(tmp_path / "results.jsonl")]
    assert titles == [job.title for job in jobs.JOBS if not jobs.missing_for(job)]


@pytest.mark.long
def test_at_a_real_shape_a_token_is_one_graph_and_memory_is_weights_and_cache():
    costs = trace("0.5B", replies=64, new_tokens=512, capacity=80 * 10**9)
    token = costs["sampling"]
    assert token.launches < 10 < 24 * 20 < token.kernels
    # In bf16: the weights, and the keys and values of 24 layers with 2 heads of 64.
    least = 2 * 494_032_768 + 64 * (128 + 512) * 2 * (2 * 24 * 2 * 64)
    assert least < token.peak < 2 * least
    assert not any(cost.math_attention for cost in costs.values())
