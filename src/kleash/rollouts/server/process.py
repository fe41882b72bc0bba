"""Start the `vllm` command on loopback with the flags that training needs, and always stop it."""

import math
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import torch

from kleash.errors import InputError, KleashError
from kleash.models.places import split_revision
from kleash.runs.files import writing
from kleash.terminal import excerpt, note
from kleash.world import world

# The only values that --max-lora-rank takes.
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)

# With a launcher's variables, vLLM's own process group would try to join the trainer's.
_OF_THE_LAUNCHER = re.compile(r"(\w+_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|ROLE_NAME|TORCHELASTIC_\w+")
# The share of a GPU that is left for CUDA contexts and for the trainer's check of the server.
_HEADROOM = 0.1
# In units of --server-timeout. Compiling a large model prints nothing for minutes.
_SILENCE_AT_START = 20
_ERROR_LINE = re.compile(r"\b\w*(?:Error|Exception|error): .*")


class NoLoRASupport(KleashError):
    """vLLM has no adapters for this architecture."""


@dataclass(frozen=True)
class GPUShare:
    """The part of the trainer's GPUs that the server gets."""

    indices: tuple[int, ...]
    fraction: float
    sleeps: bool


def share_gpus(device: torch.device, attention_heads: int, reserved: int, overlaps: bool) -> GPUShare | None:
    """`reserved` is the bytes that each trainer has yet to allocate for good. Every process must call this.

    A server that sleeps may take the rest. One that `overlaps` with the update leaves it half.
    """
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    own = torch.cuda.current_device() if device.index is None else device.index
    found = world().all_gather(lambda: (own, (free - reserved) / total - _HEADROOM))[: world().local_size]
    # Tensor parallelism must divide the heads, and the key-value heads usually number a power of two.
    indices, fractions = zip(
        *found[: math.gcd(attention_heads, 2 ** int(math.log2(len(found))))], strict=True
    )
    fraction = min(fractions) / (2 if overlaps else 1)
    if fraction < 0.01:
        raise InputError(
            f"Training leaves no room for vLLM on {device}. Start vLLM on another GPU and give its URL to "
            "--sampler, or pass --sampler local."
        )
    return GPUShare(indices, fraction, sleeps=not overlaps)


@dataclass(frozen=True)
class Launch:
    model: str
    """A place, as in `models.places`."""
    dtype: torch.dtype
    max_tokens: int
    lora_rank: int
    trust_remote_code: bool
    gpus: GPUShare | None

    def arguments(self, port: int) -> list[str]:
        name, revision = split_revision(self.model)
        words = ["serve", name, "--host", "127.0.0.1", "--port", port]
        words += ["--dtype", str(self.dtype).removeprefix("torch."), "--max-model-len", self.max_tokens]
        # By default log-probabilities ignore the temperature, and the model's config fills in top-p.
        words += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
        if revision:
            words += ["--revision", revision, "--tokenizer-revision", revision]
        if self.trust_remote_code:
            words.append("--trust-remote-code")
        if self.lora_rank:
            rank = next(rank for rank in LORA_RANKS if rank >= self.lora_rank)
            words += ["--enable-lora", "--max-lora-rank", rank, "--max-loras", 2]
        if self.gpus:
            words += ["--gpu-memory-utilization", f"{self.gpus.fraction:.2f}"]
            words += ["--tensor-parallel-size", len(self.gpus.indices)]
            words += ["--enable-sleep-mode"] * self.gpus.sleeps
        return list(map(str, words))

    def environment(self) -> dict[str, str]:
        variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        variables |= {key: value for key, value in os.environ.items() if not _OF_THE_LAUNCHER.fullmatch(key)}
        variables |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
        if self.gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
            names = [visible.split(",")[index] if visible else str(index) for index in self.gpus.indices]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(names)
            for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
                variables.pop(name, None)  # Sleep mode has an allocator of its own.
        return variables


def find_vllm() -> str:
    if (command := shutil.which("vllm")) is None:
        raise InputError(
            "--sampler vllm needs the vllm command, which is not on PATH. Install vLLM, in an environment of "
            "its own if you like, and add that to PATH. Or give the URL of a running server."
        )
    return command


@contextmanager
def running_vllm(launch: Launch, log: Path, timeout: float) -> Iterator[str]:
    """Yield the server's URL once it is ready. Its output is added to `log`."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command, url = [find_vllm(), *launch.arguments(port)], f"http://127.0.0.1:{port}"
    note(f"Starting vLLM, which can take minutes. Its log is {log}.")
    with writing(log):
        log.parent.mkdir(parents=True, exist_ok=True)
    with writing(log), log.open("a", encoding="utf-8") as output:
        print(f"$ {shlex.join(command)}", file=output, flush=True)
        start = output.tell()
        supervisor = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("supervisor.py"), str(os.getpid()), *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=launch.environment(),
            start_new_session=True,  # Ctrl-C must let the trainer finish its step first.
        )
    try:
        _wait_until_ready(url, supervisor, log, start, _SILENCE_AT_START * timeout)
        yield url
    finally:
        supervisor.terminate()
        supervisor.wait()


def _wait_until_ready(
    url: str, supervisor: subprocess.Popen[bytes], log: Path, start: int, patience: float
) -> None:
    size, changed = start, time.monotonic()
    with httpx.Client(trust_env=False, timeout=2) as client:
        while supervisor.poll() is None:
            with suppress(httpx.HTTPError):
                if client.get(f"{url}/health").is_success:
                    return
            if log.stat().st_size != size:
                size, changed = log.stat().st_size, time.monotonic()
            elif time.monotonic() - changed > patience:
                raise KleashError(
                    f"vLLM has stalled as it started: it printed nothing for {patience:.0f} seconds. See "
                    f"{log}. If it is only slow, raise --server-timeout."
                )
            time.sleep(0.1)
    output = log.read_bytes()[start:].decode(errors="replace")
    kind = NoLoRASupport if "does not support LoRA" in output else KleashError
    raise kind(
        f'vLLM exited with code {supervisor.returncode} as it started ("{_cause(output.splitlines())}"). '
        f"See {log}, or pass --sampler local."
    )


def _cause(lines: Sequence[str]) -> str:
    """The last error is the API server's, which only says that the engine has failed."""
    errors = [found[0] for line in lines if (found := _ERROR_LINE.search(line))]
    specific = [error for error in errors if "initialization failed" not in error]
    return excerpt((specific or errors or lines or ["no output"])[-1], 400)
