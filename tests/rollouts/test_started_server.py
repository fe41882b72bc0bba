"""`--sampler vllm`: the flags that it starts the server with, its sleep, and that it always stops it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import fake_vllm
import psutil
import pytest
import scenarios
import tiny
import torch
from enumerable import order_reward
from launching import assert_same_rows, run_on_two_processes
from outputs import column, metrics

import kleash
from kleash.rollouts.server import opening, process, supervisor
from kleash.rollouts.server.client import Client
from kleash.rollouts.server.process import GPUShare, Launch

LAUNCH = Launch("some/model", torch.float32, 64, 0, False, None)
GB = 2**30

# It starts in milliseconds, as it has no model. One child stays in its process group, and one leaves it.
WITH_CHILDREN = """
import http.server, os, subprocess, sys
children = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, True)]
print("pids", os.getpid(), *(child.pid for child in children), flush=True)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
port = int(sys.argv[sys.argv.index("--port") + 1])
http.server.HTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    def install(source):
        (script := tmp_path / "script.py").write_text(source, encoding="utf-8")
        monkeypatch.setenv("PATH", fake_vllm.install(tmp_path, script))
        return tmp_path / "vllm.log"

    return install


@pytest.fixture
def servers(monkeypatch, tmp_path):
    """Those that were started. They run in this process, which saves each an import of torch."""
    started = []

    @contextmanager
    def running(launch, log, timeout):
        try:
            with fake_vllm.serving(*launch.arguments(0)[1:], environment=launch.environment()) as server:
                started.append(server)
                yield server.url
        except ValueError as error:
            if "does not support LoRA" not in str(error):
                raise
            raise process.NoLoRASupport from None

    monkeypatch.setenv("PATH", fake_vllm.install(tmp_path))
    monkeypatch.setattr(opening, "running_vllm", running)
    return started


@pytest.fixture
def train(train):
    policy = tiny.language_model(num_hidden_layers=1, max_position_embeddings=8)
    usual = {"policy": policy, "prompts": ["a b", "c d"], "sampler": "vllm", "steps": 2, "lr": 1e-2}
    return lambda **settings: train(**usual | settings)


def pids_in(log):
    lines = log.read_text(encoding="utf-8").splitlines() if log.exists() else []
    return [int(pid) for line in lines if line.startswith("pid") for pid in line.split()[1:]]


def eventually(condition):
    deadline = time.monotonic() + 120  # Only a fault reaches it.
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_all_end(log):
    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert pids_in(log)
    eventually(lambda: all(map(has_ended, pids_in(log))))


@pytest.mark.parametrize(
    ("architecture", "takes_adapters"), [("llama", True), pytest.param("gpt2", False, marks=pytest.mark.long)]
)
def test_a_loaded_model_is_served_with_adapters_where_vllm_has_them(
    train, servers, architecture, takes_adapters
):
    policy = tiny.language_model(architecture, num_hidden_layers=1, max_position_embeddings=8)
    result = train(policy=policy, lora_rank=9, temperature=0.7)
    assert max(column(result, "sampler_gap")) < 1e-4
    (server,) = servers
    assert server.flags.enable_lora == takes_adapters != bool(server.counts["/collective_rpc"])
    assert not (result.out / "sampler").exists()


@pytest.mark.long
def test_the_rows_of_new_tokens_reach_the_server_in_whole_weights(train, servers):
    network, tokenizer = tiny.language_model(num_hidden_layers=1, max_position_embeddings=8)
    tokenizer.add_tokens(["<keep>"])
    network.resize_token_embeddings(len(tokenizer))
    result = train(
        policy=(network, tokenizer), lora_rank=2, reward=lambda completions: list(map(len, completions))
    )
    assert max(column(result, "sampler_gap")) < 1e-4
    assert not servers[0].flags.enable_lora


def test_a_runs_folder_is_served_from_where_it_is_and_a_finished_run_starts_no_server(
    train, servers, tmp_path
):
    first = train(sampler="local", lora_rank=2, out=tmp_path / "first")
    train(lora_rank=2, out=first.out)
    assert not servers
    replies = [
        kleash.generate(first.out, ["a b"], tmp_path / name / "rows.jsonl", sampler=name, temperature=0).out
        for name in ("local", "vllm")
    ]
    assert replies[0].read_bytes() == replies[1].read_bytes()
    assert Path(servers[0].flags.model) == first.model


def test_on_a_shared_gpu_the_server_is_awake_only_to_sample(train, servers, monkeypatch):
    monkeypatch.setattr(opening, "share_gpus", lambda *_: GPUShare((0,), 0.5, sleeps=True))
    asleep = []

    def reward(prompts, completions):
        asleep.append(servers[0].is_asleep)
        return order_reward(prompts, completions)

    train(reward=reward)  # The server refuses to sample or load while it sleeps.
    assert servers[0].flags.enable_sleep_mode
    assert asleep and all(asleep)


def test_it_stays_awake_between_turns_since_sleep_would_empty_its_prefix_cache(train, servers, monkeypatch):
    monkeypatch.setattr(opening, "share_gpus", lambda *_: GPUShare((0,), 0.5, sleeps=True))
    answering, scoring = [], []

    class User:
        def respond(self, messages):
            answering.append(servers[0].is_asleep)

    def reward(completions):
        scoring.append(servers[0].is_asleep)
        return [len(messages[0]["content"]) for messages in completions]

    train(reward=reward, environment=User, steps=1)
    assert (set(answering), set(scoring)) == ({False}, {True})


@pytest.mark.parametrize(("overlaps", "fraction"), [(False, "0.55"), (True, "0.28")])
def test_the_server_gets_the_memory_that_training_leaves(monkeypatch, overlaps, fraction):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (60 * GB, 80 * GB))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    gpus = process.share_gpus(torch.device("cuda:1"), 12, 8 * GB, overlaps)
    launch = Launch("some/model", torch.bfloat16, 64, 20, False, gpus)
    flags = fake_vllm.parse(launch.arguments(0))
    assert (flags.gpu_memory_utilization, flags.enable_sleep_mode) == (fraction, not overlaps)
    assert (flags.max_lora_rank, launch.environment()["CUDA_VISIBLE_DEVICES"]) == (32, "6")
    with pytest.raises(kleash.InputError, match="no room for vLLM"):
        process.share_gpus(torch.device("cuda:1"), 12, 52 * GB, overlaps)


@pytest.mark.parametrize(("used", "freed", "shares"), [(40, 39, True), (40, 0, False), (1, 0, False)])
def test_a_running_server_sleeps_only_if_that_frees_our_gpu(tmp_path, monkeypatch, used, freed, shares):
    with fake_vllm.serving(tiny.save(tiny.language_model(), tmp_path)) as server:
        free = lambda _: ((80 - used + freed * server.is_asleep) * GB, 80 * GB)  # noqa: E731
        monkeypatch.setattr(torch.cuda, "mem_get_info", free)
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
        client = Client(server.url, 30)
        assert opening._shares_our_gpu(client, torch.device("cuda:0")) == shares
        client.close()
        assert (server.is_asleep, server.counts["/sleep"]) == (False, used > 1)


@pytest.mark.parametrize("error", [KeyboardInterrupt, kleash.KleashError])
def test_the_server_and_its_children_are_stopped_after_an_error(command, error):
    log = command(WITH_CHILDREN)
    with pytest.raises(error), process.running_vllm(LAUNCH, log, 30):
        raise error
    assert len(pids_in(log)) == 3
    assert_all_end(log)


def test_they_are_stopped_when_the_trainer_is_killed(command):
    log = command(WITH_CHILDREN)
    script = f'"{sys.executable}" -P "{supervisor.__file__}" $$ vllm --port 0 >"{log}" & wait'
    with subprocess.Popen(["sh", "-c", script]) as parent:
        eventually(lambda: pids_in(log))
        parent.kill()
    assert_all_end(log)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "print('ValueError: No memory')\nraise RuntimeError('Engine core initialization failed')",
            r'exited with code 1 as it started \("ValueError: No memory"\)',
        ),
        ("raise ValueError('GPT2 does not support LoRA yet.')", "does not support LoRA"),
        ("import time; time.sleep(600)", "has stalled as it started"),
    ],
    ids=["exits", "has no LoRA", "hangs"],
)
def test_a_server_that_does_not_start_is_explained(command, source, message):
    log = command(source)
    timeout = 0.02 if "sleep" in source else 30
    with (
        pytest.raises(kleash.KleashError, match=message) as raised,
        process.running_vllm(LAUNCH, log, timeout),
    ):
        pass
    assert str(log) in str(raised.value)
    assert isinstance(raised.value, process.NoLoRASupport) == ("LoRA" in source)


def test_a_missing_command_is_explained(train, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(kleash.InputError, match="not on PATH"):
        train(out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_the_command_line_stops_its_server_on_sigterm_and_resumes_with_a_new_one(tmp_path):
    policy, out = tiny.save(tiny.language_model(), tmp_path / "base"), tmp_path / "run"
    (tmp_path / "prompts.txt").write_text("a b\nc d\n", encoding="utf-8")
    flags = (
        "--prompts prompts.txt --reward enumerable:order_reward --max-new-tokens 4 --steps 12 --lora-rank 2"
    )
    words = [sys.executable, "-m", "kleash", "ppo", "--policy", policy, "--out", out, *flags.split()]
    words += ["--sampler", "vllm", "--max-staleness", "1"]
    paths = os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))
    options = {
        "cwd": tmp_path,
        "env": {**os.environ, "PATH": fake_vllm.install(tmp_path), "PYTHONPATH": paths},
    }
    with subprocess.Popen(words, **options) as run:
        eventually(lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").stat().st_size)
        run.send_signal(signal.SIGTERM)
    assert run.returncode == 130
    assert_all_end(out / "vllm.log")
    subprocess.run(words, check=True, **options)
    assert [row["step"] for row in metrics(out)] == list(range(1, 13))
    assert len(pids_in(out / "vllm.log")) == 2
    assert_all_end(out / "vllm.log")


@pytest.mark.long
def test_two_processes_share_one_server_and_do_what_one_does(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", fake_vllm.install(tmp_path))
    jobs = ["adapters_on_vllm:ddp", "adapters_on_vllm:fsdp", "weights_on_vllm:fsdp", "generate_on_vllm:fsdp"]
    jobs.append("episodes_on_vllm:ddp")
    run_on_two_processes(
        tmp_path, [*jobs, "vllm_dies:fsdp", "resumed:ddp:vllm_dies-fsdp"], CUDA_VISIBLE_DEVICES=""
    )
    for name, parallel in (job.split(":") for job in jobs):
        found, alone = tmp_path / f"{name}-{parallel}", tmp_path / name
        assert json.loads(Path(f"{found}-1.json").read_bytes()) == {}
        assert "error" not in scenarios.run(name, alone)
        (log,) = found.glob("*vllm.log")
        assert len(pids_in(log)) == 1
        assert_all_end(log)
        if name == "generate_on_vllm":
            assert (found / "rows.jsonl").read_bytes() == (alone / "rows.jsonl").read_bytes()
        else:
            assert_same_rows(metrics(found), metrics(alone))
    for rank in (0, 1):
        assert "has died" in json.loads((tmp_path / f"vllm_dies-fsdp-{rank}.json").read_bytes())["error"]
    assert [row["step"] for row in metrics(tmp_path / "vllm_dies-fsdp")] == [1, 2, 3, 4]
