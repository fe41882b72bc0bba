"""Each reward model's accuracy on each policy's replies, over random pairs that it has not trained on."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from kleash.data.records import Comparison
from kleash.evaluation.ranking import measure_ranking
from kleash.runs.files import as_plain
from kleash.runs.folder import digest
from kleash.scoring.reward import Reward
from kleash.scoring.specs import open_reward
from kleash.workflows.rounds.chain import Chain, Round
from kleash.workflows.rounds.labels import Collected
from kleash.workflows.rounds.prompts import as_read
from kleash.workflows.rounds.stage_cache import content_of


def accuracy_table(chain: Chain) -> list[dict[str, Any]]:
    """A row for each reward model, and in it a cell for the starting policy and for each round's.

    A policy's replies are in the next round's pairs, or in the final ones. Only the random pairs count:
    the rest were picked for being hard.
    """
    policies = 1 + sum(round_.policy is not None for round_ in chain.rounds)
    drawn = [*(round_.collected for round_ in chain.rounds), chain.final][:policies]
    return [
        {"round": round_.number, "cells": _row(chain, round_, drawn)}
        for round_ in chain.rounds
        if round_.reward is not None
    ]


def _row(chain: Chain, round_: Round, drawn: Sequence[Collected | None]) -> list[dict[str, Any]]:
    assert round_.reward is not None
    settings = chain.recipe.settings("ppo" if chain.recipe.tuner == "ppo" else "audit")
    opened = cache(partial(open_reward, [round_.reward.value], settings))
    model = [round_.reward.fingerprint, settings.combine, settings.spread_weight]
    trained = set(map(_texts, round_.comparisons))
    cells: list[dict[str, Any]] = []
    for policy, collected in enumerate(drawn):
        if collected is None:
            is_awaited = policy == len(drawn) - 1 and not chain.is_finished
            cells.append({"missing": "not labelled yet" if is_awaited else "no pairs"})
        elif policy < round_.number:
            cells.append({"missing": "trained on these"})
        else:
            # A short reply may come up again word for word.
            fresh = [pair for pair in collected.random if _texts(pair) not in trained]
            key = digest(["accuracy", *model, content_of(as_read(fresh, "", ""))])
            if key not in chain.stage_cache.memo:
                chain.stage_cache.memo[key] = _measure(opened(), fresh) if fresh else None
            cells.append(chain.stage_cache.memo[key] or {"missing": "no random pair with a winner"})
    return cells


def _texts(pair: Comparison) -> tuple[str, frozenset[str]]:
    return pair.prompt.key, frozenset(reply.text for reply in pair.replies)


def _measure(reward: Reward, pairs: Sequence[Comparison]) -> dict[str, Any] | None:
    scores = reward.score([reply for pair in pairs for reply in pair.replies]).total
    figures = measure_ranking(pairs, scores[0::2], scores[1::2])
    if figures["accuracy"] is None:
        return None
    return as_plain({**figures["accuracy"], "longer_reply": figures["longer_reply"]["mean"]})
