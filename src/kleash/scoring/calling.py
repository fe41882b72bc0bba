"""How TRL, verl and OpenRLHF call a reward function. A function is known by the names of its arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any, Protocol

from kleash.data.records import Reply
from kleash.errors import InputError, suggest
from kleash.scoring.formats import Formatting, Queries, ground_truth, label
from kleash.scoring.scorer import ScoringContext

Call = Callable[[], Any]


class Caller(Protocol):
    def calls(self, replies: Sequence[Reply], context: ScoringContext) -> list[Call]:
        """The calls that score these replies. They get copies, so that they cannot change the data."""

    def scores(self, results: list[Any], context: ScoringContext) -> Any:
        """From what the calls returned. Other figures in the results go to the context's metrics."""


class _ByKeyword:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._parameters = _parameters(function)

    def _call(self, offered: Mapping[str, Any]) -> Call:
        for name, parameter in self._parameters.items():
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and name not in offered:
                raise InputError(
                    f'{self._name} takes "{name}", which is no column of the data.{suggest(name, offered)} '
                    f"It is called by keyword, and can take: {', '.join(offered)}."
                )
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        taken = {name: value for name, value in offered.items() if takes_any or name in self._parameters}
        return partial(self._function, **taken)


class TRLCaller(_ByKeyword):
    """`f(prompts, completions, **columns)`, once for the batch."""

    def __init__(self, function: Callable[..., Any], name: str, always_messages: bool) -> None:
        super().__init__(function, name)
        self._always_messages = always_messages

    def gets_messages(self, reply: Reply) -> bool:
        return self._always_messages or reply.episode is not None or not isinstance(reply.prompt.content, str)

    def calls(self, replies: Sequence[Reply], context: ScoringContext) -> list[Call]:
        prompts, completions = zip(*map(self._texts, replies), strict=True) if replies else ((), ())
        columns = dict.fromkeys(name for reply in replies for name in reply.prompt.columns)
        offered = {
            **_circumstances(self._function, [reply.finished for reply in replies], context),
            **{str(name): [deepcopy(one.prompt.columns.get(name)) for one in replies] for name in columns},
            "prompts": list(prompts),
            "completions": list(completions),
            "completion_ids": [None if one.token_ids is None else list(one.token_ids) for one in replies],
            "trainer_state": SimpleNamespace(global_step=context.steps_done, max_steps=context.steps),
            "log_metric": lambda name, value: context.metrics.setdefault(name, []).append(float(value)),
            "log_extra": lambda column, values: context.extras.setdefault(column, []).extend(values),
        }
        instances = [reply.episode and reply.episode.instance for reply in replies]
        if any(instance is not None for instance in instances):
            offered["environments"] = instances
        return [self._call(offered)]

    def _texts(self, reply: Reply) -> tuple[Any, Any]:
        if self.gets_messages(reply):
            return deepcopy(list(reply.prompt.messages)), deepcopy(list(reply.turns))
        return reply.prompt.text, reply.text

    def scores(self, results: list[Any], context: ScoringContext) -> Any:
        return results[0]


class VerlCaller(_ByKeyword):
    """`compute_score(data_source, solution_str, ground_truth, extra_info)`, once for each reply.

    With those names in the plural, it is called once for the batch.
    """

    @property
    def _is_batched(self) -> bool:
        return "solution_strs" in self._parameters

    def calls(self, replies: Sequence[Reply], context: ScoringContext) -> list[Call]:
        rows = [self._row(reply) for reply in replies]
        asked = [_asked_for(self._function, reply, context) for reply in replies]
        if self._is_batched and rows:
            batch: dict[str, Any] = {f"{name}s": [row[name] for row in rows] for name in rows[0]}
            batch |= {name: [one[name] for one in asked] for name in asked[0]}
            if "phase" in batch and not any("phase" in reply.prompt.columns for reply in replies):
                batch["phase"] = context.phase
            return [self._call(batch)]
        return [self._call(row | one) for row, one in zip(rows, asked, strict=True)]

    def _row(self, reply: Reply) -> dict[str, Any]:
        prompt = reply.prompt
        truth = ground_truth(prompt)
        if truth is None and "reward_model" not in prompt.columns:
            raise InputError(
                f"{self._name} is called as verl calls a reward, but {prompt.place or 'a row'} has no ground "
                "truth. Put it in a column named ground_truth, answer or label."
            )
        return {
            "data_source": prompt.columns.get("data_source", ""),
            "solution_str": reply.text,
            "ground_truth": deepcopy(truth),
            "extra_info": deepcopy(prompt.columns.get("extra_info") or {}),
        }

    def scores(self, results: list[Any], context: ScoringContext) -> Any:
        each = results[0] if self._is_batched and results else results
        if not isinstance(each, list | tuple):
            return each
        for result in each:
            if isinstance(result, Mapping):
                _log({name: value for name, value in result.items() if name != "score"}, context)
        return [result.get("score", result) if isinstance(result, Mapping) else result for result in each]


class OpenRLHFCaller:
    """`reward_func(queries, prompts, labels)`, once for each reply, with lists of one."""

    def __init__(self, function: Callable[..., Any], queries: Queries) -> None:
        self._function, self.queries = function, queries

    def calls(self, replies: Sequence[Reply], context: ScoringContext) -> list[Call]:
        return [
            partial(
                self._function,
                [query],
                [prompt],
                [deepcopy(label(reply.prompt))],
                **self._named(reply, context),
            )
            for reply in replies
            for prompt, query in [self.queries.texts(reply)]
        ]

    def _named(self, reply: Reply, context: ScoringContext) -> dict[str, Any]:
        """What belongs to a reply comes as a list of one, like the other arguments."""
        return {
            name: value if name == "phase" and name not in reply.prompt.columns else [value]
            for name, value in _asked_for(self._function, reply, context).items()
        }

    def scores(self, results: list[Any], context: ScoringContext) -> Any:
        for result in results:
            if isinstance(result, Mapping):
                _log(result.get("extra_logs") or {}, context)
        return [_only(one.get("rewards", one) if isinstance(one, Mapping) else one) for one in results]


def caller_for(function: Callable[..., Any], name: str, formatting: Formatting) -> Caller:
    names = list(_parameters(function))
    if not {"completions", "completion_ids"}.intersection(names):
        if {"solution_str", "solution_strs"}.intersection(names):
            return VerlCaller(function, name)
        if names[:1] == ["queries"]:
            return OpenRLHFCaller(function, Queries(name, formatting))
    return TRLCaller(function, name, always_messages=formatting.format == "template")


def _circumstances(function: Any, finished: Any, context: ScoringContext) -> dict[str, Any]:
    """`finished` and `phase`. A function may have its own use for those names, and have them bound."""
    bound = function.keywords if isinstance(function, partial) else ()
    offered = {"finished": finished, "phase": context.phase}
    return {name: value for name, value in offered.items() if name not in bound}


def _asked_for(function: Any, reply: Reply, context: ScoringContext) -> dict[str, Any]:
    """Those of a reply's circumstances that a function names. A data column of the same name wins."""
    offered, names = _circumstances(function, reply.finished, context), _parameters(function)
    return {name: deepcopy(reply.prompt.columns.get(name, v)) for name, v in offered.items() if name in names}


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(function, "forward", function)).parameters


def _only(value: Any) -> Any:
    """The one item of a list or tensor. Anything else is left for the caller to check."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return _only(value[0]) if isinstance(value, list | tuple) and len(value) == 1 else value


def _log(figures: Mapping[str, Any], context: ScoringContext) -> None:
    for name, value in figures.items():
        if isinstance(number := _only(value), Real):
            context.metrics.setdefault(str(name), []).append(float(number))
