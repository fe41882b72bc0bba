"""The jobs of each part, in the order that they run."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.job import Job

_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_MODEL = "distilbert/distilgpt2"
_TUNINGS = {"LoRA 16": 16, "every weight": 0}

MACHINE = Job(part="machine", task="matmul", steps=20)


def _peer(job: Job, name: str = "TRL") -> Job:
    return replace(job, side="peer", name=name)


def _three_ways(job: Job, whole_run: bool) -> Iterator[Job]:
    yield _peer(job)
    yield replace(job, name="kleash, separate critic", critic="separate")
    yield replace(job, name="kleash, value head", whole_run=whole_run)


def _ppo() -> Iterator[Job]:
    for case, rank in _TUNINGS.items():
        job = Job(part="ppo", case=case, workload="chat", policy=_CHAT_MODEL, lora_rank=rank)
        yield from _three_ways(job, whole_run=True)


def _rloo() -> Iterator[Job]:
    job = Job(part="rloo", case="LoRA 16", task="rloo", workload="chat", policy=_CHAT_MODEL)
    yield from (_peer(job), job)


def _pairs() -> Iterator[Job]:
    dpo = Job(
        part="pairs", case="DPO", task="dpo", workload="pairs", policy=_CHAT_MODEL, steps=3, batch_size=8
    )
    for job in (dpo, replace(dpo, case="reward model", task="reward")):
        yield from (replace(_peer(job), micro_batch=1), job)


def _sampler() -> Iterator[Job]:
    job = Job(part="sampler", task="sampler", workload="chat", policy=_CHAT_MODEL, steps=3)
    yield from (_peer(job, "transformers"), job)


def _fixed() -> Iterator[Job]:
    job = Job(part="fixed", case="every weight", workload="fixed", policy=_SMALL_MODEL, lora_rank=0)
    yield from _three_ways(replace(job, steps=3, max_new_tokens=32, micro_batch=8), whole_run=False)


def _learning() -> Iterator[Job]:
    job = Job(part="learning", workload="demo", policy=_SMALL_MODEL, max_new_tokens=16, micro_batch=8)
    job = replace(job, target=0.4, most_replies=640, epochs=1, lr=2e-3)
    for seed in range(3):
        yield replace(_peer(job), seed=seed, critic_lr=2e-5)
        yield replace(job, seed=seed)


def _scaling() -> Iterator[Job]:
    job = Job(part="scaling", workload="random", lora_rank=0, steps=5, max_new_tokens=32, whole_run=True)
    yield replace(job, name="16 replies, 1,000 prompts")
    yield replace(job, name="160 replies", batch_size=160)
    yield replace(job, name="10,000 prompts", prompts=10_000)
    small = replace(job, width=64, batch_size=8, whole_run=False)
    chores = {"eval_every": 50, "checkpoint_every": 50}
    yield replace(small, name="500 short steps", steps=500, max_new_tokens=8, options=chores)
    yield replace(small, name="150,000 words, 512 tokens", steps=1, vocabulary=150_000, max_new_tokens=512)
    yield Job(part="scaling", name="help", task="help", steps=10)


PARTS = {
    "ppo": _ppo,
    "rloo": _rloo,
    "pairs": _pairs,
    "sampler": _sampler,
    "fixed": _fixed,
    "learning": _learning,
    "scaling": _scaling,
}
