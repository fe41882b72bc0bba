"""kleash's side of the benchmark runs, and counts what kleash did."""

import importlib
import pkgutil

import pytest
import tiny
from outputs import rows

import benchmarks
from benchmarks.job import Inputs, Job
from benchmarks.results import Result
from benchmarks.summary import summary
from benchmarks.workers.__main__ import measure
from kleash.supervised.preferences import BradleyTerryLoss, DPOLoss

PROMPTS = [{"prompt": prompt} for prompt in tiny.prompts(3)[:8]]
PAIRS = [
    {
        "prompt": [{"role": "user", "content": "the film " * size}],
        "chosen": [{"role": "assistant", "content": "was good"}],
        "rejected": [{"role": "assistant", "content": "bad"}],
    }
    for size in range(1, 5)
]


@pytest.fixture
def measured(tmp_path, no_report):
    def run(task, data, tokenizer=None, **settings):
        policy = tiny.save(tiny.language_model(tokenizer=tokenizer), tmp_path / "policy")
        half = len(data) // 2
        job = Job(part="ppo", task=task, batch_size=half, max_new_tokens=4, lora_rank=2, **settings)
        inputs = Inputs(policy, rows=data, batches=[data[:half], data[half:]])
        return Result(job, "", **measure(job, inputs, tmp_path / "out"))

    return run


def test_every_module_that_needs_no_baseline_imports():
    names = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
    assert "benchmarks.workloads" in names
    for name in names:
        if ".trl_" not in name:
            importlib.import_module(name)


@pytest.mark.parametrize(("task", "whole_run"), [("ppo", True), ("rloo", False)])
def test_a_step_has_the_runs_own_times_and_tokens(measured, tmp_path, task, whole_run):
    result = measured(task, PROMPTS, whole_run=whole_run, options={"eval_every": 1})
    logs = (rows(tmp_path / "out" / name) for name in ("metrics.jsonl", "timings.jsonl"))
    for step, row, timing in zip(result.steps, *logs, strict=True):
        assert {"step": row["step"], **step["phases"]} == timing
        assert (step["given"], step["generated"]) == (4 * 3, 4 * row["length"])
        assert step["optimizer_steps"] == row["optimizer_steps"]
        assert all(f"{phase.title()}, s" in summary([result], ["ppo"]) for phase in step["phases"])
    assert (tmp_path / "out" / "model").exists() == whole_run


@pytest.mark.parametrize(
    ("task", "loss", "phases"),
    [("dpo", DPOLoss, {"reference", "update"}), ("reward", BradleyTerryLoss, {"update"})],
)
def test_pairs_are_counted_as_kleash_reads_them(measured, monkeypatch, task, loss, phases):
    read, sequences = set(), loss.sequences
    monkeypatch.setattr(
        loss, "sequences", lambda self, pair: (read.update(sequences(self, pair)), sequences(self, pair))[1]
    )
    tokenizer = tiny.text_tokenizer(tiny.CHAT_TEMPLATE)
    tokenizer.eos_token = "<|end|>"
    result = measured(task, PAIRS, tokenizer)
    trained = [tokens for tokens in read if "film" in tokenizer.decode(tokens)]
    assert sum(result.column("given")) == sum(map(len, trained))
    assert [set(step["phases"]) for step in result.steps] == [phases] * 2


def test_sampling_is_timed_apart_from_loading(measured):
    result = measured("sampler", PROMPTS)
    assert [list(step["phases"]) for step in result.steps] == [["sampling"]] * 2
    assert result.column("given") == [4 * 3] * 2
    assert all(4 <= count <= 4 * 4 for count in result.column("generated"))
