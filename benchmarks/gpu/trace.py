"""Count what one PPO step would ask of a GPU, with none at hand: `python -m benchmarks.gpu.trace 1.5B 8B`.

The real code runs on the tests' pretend device, at the model's real shape but with no arithmetic. The figures
are computed, not measured. docs/performance.md says what they leave out.
"""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

import kleash
from benchmarks.gpu.hollow import Hollow
from benchmarks.gpu.jobs import PROMPT_TOKENS, QUANTIZED, prompts, words
from benchmarks.gpu.shapes import SHAPES, config_of, tokenizer_of
from benchmarks.summary.tables import Row, figure, table
from benchmarks.workers.meter import Done
from benchmarks.workers.tokens import checksum_reward
from kleash.rl.step import PPOTrainer
from kleash.rollouts.generator import RolloutGenerator
from kleash.rollouts.trajectory import Rollout
from kleash.training.optimizer import Optimizer
from kleash.training.trackers import PhaseTimer
from tests.pretend_cuda import Card, pretend_cuda

# Tracing every token would take an hour. Replies are stopped at each of these lengths, in a cache that has
# room for whole ones, and the difference gives the cost of a token.
_SHORT, _LONG = 8, 24
_MINIBATCH = 64
_WORD = words(1)[0]

_PHASES = {
    "sampling": "One more token for every reply",
    "reference": "Old policy and reference",
    "update": f"An optimizer step on {_MINIBATCH} replies",
}


class Cost(NamedTuple):
    launches: float
    kernels: float
    waits: float
    math_attention: float
    peak: int


def _take_cost(card: Card) -> Cost:
    """What the card was asked since the last call."""
    cost = Cost(card.launches, card.kernels, card.waits.total(), card.math_attention, card.peak)
    card.launches = card.kernels = card.math_attention = 0
    card.waits.clear()
    card.peak = card.held
    return cost


def trace(shape: str, replies: int, new_tokens: int, capacity: int, **settings: Any) -> dict[str, Cost]:
    """For each token of sampling, and for the phases after it. It trains LoRA with a value head."""
    config, costs = config_of(shape), dict[str, Cost]()
    tokenizer = tokenizer_of(config.vocab_size)

    def sample_rollout(trainer: PPOTrainer, step: int) -> Rollout:
        def stopped_at(length: int, count: int = replies) -> tuple[Rollout, Cost]:
            _take_cost(card)
            rollout = RolloutGenerator(trainer.policy, [_WORD * length]).sample(trainer.prompts[:count], (0,))
            assert {len(one.tokens) for one in rollout.trajectories} == {length}
            return rollout, _take_cost(card)

        stopped_at(_SHORT, _MINIBATCH)  # The first rollout also checks its graph.
        short, (rollout, long) = stopped_at(_SHORT)[1], stopped_at(_LONG)
        rates = ((b - a) / (_LONG - _SHORT) for a, b in zip(short[:-1], long[:-1], strict=True))
        costs["sampling"] = Cost(*rates, long.peak)
        return _lengthened(rollout, new_tokens)

    def lap(timer: PhaseTimer, phase: str) -> None:
        costs.setdefault(phase, _take_cost(card))

    def first_step(optimizer: Optimizer, step: Any = Optimizer.step) -> None:
        step(optimizer)
        costs["update"] = _take_cost(card)
        raise Done

    with (
        pretend_cuda(capacity, Hollow(tokenizer(_WORD)["input_ids"][0])) as card,
        # With no arithmetic, the fast path cannot be compared with the model's own forward.
        patch("kleash.forward.self_check.relative_difference", lambda *_: 0.0),
        patch.object(PPOTrainer, "sample_rollout", sample_rollout),
        patch.object(PhaseTimer, "lap", lap),
        patch.object(Optimizer, "step", first_step),
        TemporaryDirectory() as out,
        suppress(Done),
    ):
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        *rows, held_out = prompts(replies + 1, seed=0)
        sizes = {"batch_size": replies, "max_new_tokens": new_tokens, "minibatches": replies // _MINIBATCH}
        brief = {"steps": 1, "lora_rank": 16, "eval_prompts": [held_out], "stop": _WORD * 2}
        kleash.ppo(
            (network, tokenizer), rows, checksum_reward, out, device="cuda", **sizes, **brief, **settings
        )
    return costs


def _lengthened(rollout: Rollout, length: int) -> Rollout:
    """As if every reply had gone on to the limit."""

    def whole(trajectory: Any) -> Any:
        ((prompt, reply),) = trajectory.turns
        reply = replace(reply, tokens=reply.tokens[:1] * length, logprobs=reply.logprobs[:1] * length)
        return replace(trajectory, turns=((prompt, reply),))

    hidden = rollout.hidden_states and [one.new_empty(length, one.shape[1]) for one in rollout.hidden_states]
    return replace(rollout, trajectories=list(map(whole, rollout.trajectories)), hidden_states=hidden)


def _row(model: str, phase: str, cost: Cost) -> Row:
    names = ("Launches", "Kernels", "Host waits", "Math attention")
    counts = {name: figure(count) for name, count in zip(names, cost, strict=False)}
    return {"Model": model, "Phase": phase, **counts, "Peak GB": f"{cost.peak / 1e9:.1f}"}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.trace", description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--replies", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--gigabytes", type=int, default=80, help="the card's memory")
    parser.add_argument("--quantize", choices=["4bit"], help="with gradient checkpointing")
    flags = parser.parse_args(arguments)
    if flags.replies < 1 or flags.replies % _MINIBATCH or flags.new_tokens <= _LONG:
        parser.error(f"give a multiple of {_MINIBATCH} replies, of over {_LONG} tokens")
    rows, settings = [], QUANTIZED.options if flags.quantize else {}
    for shape in flags.shapes:
        costs = trace(shape, flags.replies, flags.new_tokens, flags.gigabytes * 10**9, **settings)
        rows += [_row(shape, title, costs[phase]) for phase, title in _PHASES.items()]
    print(f"Computed for {flags.replies} replies of {PROMPT_TOKENS} + {flags.new_tokens} tokens.\n")
    print(table(rows))


if __name__ == "__main__":
    main()
