"""`kleash generate`: a reply to every prompt, or the best of several."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kleash.data.columns import ROLES, plain, series
from kleash.data.reader import counted
from kleash.data.records import Prompt
from kleash.data.stream import RowStream, open_rows
from kleash.devices.launch import distributed
from kleash.errors import InputError
from kleash.models.loader import PolicyLoader
from kleash.randomness import Purpose
from kleash.rollouts.environment import Environment, open_environment
from kleash.rollouts.samplers import frozen_samplers, require_sampler
from kleash.rollouts.trajectory import Rollout
from kleash.runs.output import batches, checked_output, require_same_rows, row_writer
from kleash.scoring.chat_answers import answers_beside, answers_until_written
from kleash.scoring.reward import Reward, none_if_nan
from kleash.scoring.specs import open_reward
from kleash.settings.base import command
from kleash.settings.inference import GenerateSettings
from kleash.terminal import note, progress, warn
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.prompts import EncodedPrompt, encode_prompt
from kleash.tokenization.templates import UnusableRow
from kleash.world import world

# On a server or a GPU, more replies at once are faster.
_REPLIES_AT_ONCE, _REPLIES_AT_ONCE_IN_BULK = 128, 1024
_OUTDATED = ("chosen", "rejected", "messages", "replies", "ranked", "scores")


@dataclass(frozen=True, kw_only=True)
class GenerateResult:
    out: Path
    rows: int
    finished: float
    """The share of replies that ended before the length limit, or any limit on an episode."""

    def __str__(self) -> str:
        return (
            f"Wrote {self.rows:,} replies to {self.out}; {self.finished:.0%} ended before the length limit."
        )


@command(GenerateSettings)
@distributed
def generate(settings: GenerateSettings) -> GenerateResult:
    """Sample a reply to each prompt, in order. With `best_of`, keep the one that a reward likes most."""
    out = checked_output(settings.out, settings.prompts)
    require_sampler(settings.sampler)
    stream = open_rows(
        settings.prompts,
        settings,
        name="prompts",
        prompts_only=True,
        has_environment=settings.environment is not None,
    )
    loader = PolicyLoader.find(settings.policy, settings)
    tokenizer = loader.tokenizer
    environment = open_environment(settings, tokenizer)

    require_same_rows(settings, "prompts", (row.raw for row in stream))
    # A first pass, so that a bad row stops the command before the long work and not in the middle of it.
    skipped: Counter[str] = Counter()
    first: list[EncodedPrompt] = []
    total = longest = 0
    for prompt in _prompts(stream, tokenizer, settings, environment, skipped):
        first += [prompt] if total < _REPLIES_AT_ONCE else []
        total, longest = total + 1, max(longest, len(prompt.tokens) + prompt.max_new_tokens)
    if not total:
        raise InputError(f"No prompt is left in {stream.name}: skipped {counted(skipped)}.")
    note("; ".join([f"{stream.name}: {stream.layout}; {total:,} prompts", *stream.notes]))
    if skipped:
        warn(f"Skipped {counted(skipped)}.")

    own = environment.scorers if environment else ()
    needs_reward = settings.reward or own or settings.best_of > 1
    reward = (
        open_reward(settings.reward, settings, tokenizer, own, answers_beside(out)) if needs_reward else None
    )
    loaded = loader.load_savable(settings.temperature or 1.0)
    is_bulk = settings.sampler != "local" or loader.placement.device.type == "cuda"
    at_once = _REPLIES_AT_ONCE_IN_BULK if is_bulk else _REPLIES_AT_ONCE
    count = max(at_once // settings.best_of, 1) * world().size
    done = finished = 0
    with (
        answers_until_written(out),
        frozen_samplers(settings, loader.spec, loaded, first, longest, out, environment) as samplers,
        row_writer(out) as write,
        progress("prompt", total) as bar,
    ):
        rollouts = samplers.generator(loaded.frozen[0], settings.temperature)
        for batch in batches(_prompts(stream, tokenizer, settings, environment, Counter()), count):
            candidates = [prompt for prompt in batch for _ in range(settings.best_of)]
            seed = (settings.seed, Purpose.GENERATION)
            rollout = rollouts.sample(
                candidates, seed, first_index=done * settings.best_of, group_size=settings.best_of
            )
            for row in _best(rollout, settings.best_of, reward):
                write(row)
                finished += row["finished"]
            done += len(batch)
            bar.advance(len(batch), sample=rollout.replies[-1].text)
    return GenerateResult(out=out, rows=total, finished=finished / total)


def _prompts(
    stream: RowStream,
    tokenizer: ChatTokenizer,
    settings: GenerateSettings,
    environment: Environment | None,
    skipped: Counter[str],
) -> Iterator[EncodedPrompt]:
    if environment:
        tokenizer = tokenizer.with_context(environment.max_tokens)
    for row in stream:
        if not row.records and not row.is_joined:
            skipped[row.skipped or "no prompt"] += 1
        for prompt in (record for record in row.records if isinstance(record, Prompt)):
            try:
                equipped = environment.tasks.equip(prompt) if environment else prompt
                yield encode_prompt(equipped, tokenizer, settings.max_new_tokens)
            except UnusableRow as problem:
                if not settings.skip_bad_rows:
                    raise
                skipped[problem.reason] += 1


def _best(rollout: Rollout, best_of: int, reward: Reward | None) -> Iterator[dict[str, Any]]:
    scores = None if reward is None else reward.score(rollout.replies, group=best_of).total
    for start in range(0, len(rollout.trajectories), best_of):
        index = start
        if scores is not None:
            index += int(np.argmax(np.nan_to_num(scores[start : start + best_of], nan=-np.inf)))
        best = rollout.trajectories[index]
        prompt = best.reply.prompt
        row: dict[str, Any] = {
            "prompt": prompt.plain,
            "completion": best.reply.plain,
            "finished": best.finished,
            **(best.reply.episode.counts if best.reply.episode else {}),
        }
        if prompt.tools:
            row["tools"] = prompt.tools
        if scores is not None:
            row["score"] = none_if_nan(scores[index])
        yield {**row, **{name: value for name, value in _carried(prompt.columns).items() if name not in row}}


def _carried(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Reward functions may want a row's other columns, but old pairs and scores would hide the new reply."""
    names = {plain(name): name for name in columns}
    dropped = {*series(names, "reply").values(), *(name for role in _OUTDATED for name in ROLES[role])}
    return {name: value for name, value in columns.items() if plain(name) not in dropped}
