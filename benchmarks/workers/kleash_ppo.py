"""`kleash.ppo`, with a critic or with RLOO."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kleash.data.layouts.sample import Sample

import kleash
from benchmarks.job import BETA, RLOO_GROUP, Inputs, Job
from benchmarks.workers.arithmetic import Arithmetic
from benchmarks.workers.kleash_common import count_samples, on_each_step, training_settings
from benchmarks.workers.meter import Meter, spy
from benchmarks.workers.sentiment import Sentiment
from kleash.randomness import Purpose
from kleash.rollouts.trajectory import Sampler
from kleash.scoring.reward import Reward
from kleash.stages import ppo_loop


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    arithmetic = Arithmetic(inputs.policy, job)

    def count(samples: Sequence[Sample]) -> None:
        meter.counts["flops"] = arithmetic.ppo(count_samples(samples, meter), inputs.reward_model is not None)

    def end_step(row: Mapping[str, Any]) -> None:
        meter.end_step(seconds=row["seconds"], kl=row["kl"], objective=row["reward"] - BETA * row["kl"])

    if not job.whole_run:
        _shorten_calibration()
    # Evaluations sample too, but the last sampling before a step's row is that step's rollout.
    spy(Sampler, "sample", before=lambda *_, **__: meter.begin_step("sampling"), after=count)
    meter.mark(ppo_loop, "measure_drift", "reference")
    meter.mark(Reward, "score", "reward")
    meter.mark(ppo_loop, "build_experience", "experience")
    meter.mark(ppo_loop, "improve_policy", "update")
    on_each_step(end_step)

    rloo = {"advantage": "rloo", "samples_per_prompt": RLOO_GROUP}
    settings = {
        "steps": job.steps,
        "epochs": job.epochs,
        "minibatches": job.minibatches,
        "max_new_tokens": job.max_new_tokens,
        "beta": BETA,
        "normalize_reward": False,
        "unfinished_penalty": 0,
        "guard": "watch",
        # Given, so that none is held out and the batches are those that the peer gets.
        "eval_prompts": inputs.rows[:2],
        "eval_size": 2,
        "eval_every": job.steps,
        **(rloo if job.task == "rloo" else {"critic": job.critic}),
        **training_settings(job, out),
    }
    kleash.ppo(inputs.policy, inputs.rows, _reward(job, inputs), **settings)


def _reward(job: Job, inputs: Inputs) -> Any:
    if inputs.sentiment is not None:
        return Sentiment(**inputs.sentiment, device=job.device).score
    return inputs.reward_model or _share_of_ones


def _share_of_ones(completions: list[str]) -> list[float]:
    """A reward that costs nothing, for the random workload, whose words are numbered."""
    return [completion.count("1") / (len(completion) + 1) for completion in completions]


def _shorten_calibration() -> None:
    """Its replies would cost as much as a step, and set a scale that these runs do not use."""
    sample = Sampler.sample

    def shortened(self: Sampler, prompts: Any, key: Sequence[int], *rest: Any, **named: Any) -> list[Sample]:
        return sample(self, prompts[:2] if key[1] == Purpose.CALIBRATION else prompts, key, *rest, **named)

    Sampler.sample = shortened  # type: ignore[method-assign]
