"""Well-known layouts, each described by the `--columns` and `--winners` that read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kleash.data.columns import plain, split_path
from kleash.data.first_rules import first_rules_apply
from kleash.data.layouts.cells import Flat, Wanted, is_blank
from kleash.data.paths import value_at
from kleash.settings.reading import Comparisons, Reading

_PROMPT_ROLES = {"prompt", "messages", "input", "system", "history", "tools"}
_OPTIONAL_ROLES = {"system", "tools"}
_ROWS_TESTED = 50


@dataclass(frozen=True)
class Preset:
    name: str
    columns: Mapping[str, str]
    """The path for each role. In `a|b`, each row gives the first that it has."""
    requires: tuple[str, ...] = ()
    """More paths that must be there, where those of `columns` are too common to tell."""
    winners: Mapping[str, str] = field(default_factory=dict)
    note: str | None = None


_SIGNED_SCALE = {"-3": "a", "-2": "a", "-1": "a", "0": "tie", "1": "b", "2": "b", "3": "b", "-100": "skip"}
_FIRST_TURN = "only the first turn of each question is read"

# The first that fits wins.
PRESETS = (
    Preset(
        "summarize_from_feedback comparisons",
        {
            "prompt": "info.post|info.article",
            "reply_a": "summaries.0.text",
            "reply_b": "summaries.1.text",
            "winner": "choice",
        },
        winners={"0": "a", "1": "b"},
    ),
    Preset(
        "summarize_from_feedback ratings",
        {"prompt": "info.post|info.article", "completion": "summary.text", "scores": "summary.axes.overall"},
    ),
    Preset("WebGPT comparisons", {"prompt": "question.full_text"}),
    Preset(
        "HelpSteer ratings",
        {"prompt": "prompt", "completion": "response", "scores": "helpfulness"},
        requires=("correctness", "coherence", "complexity", "verbosity"),
    ),
    Preset(
        "HelpSteer2 preferences",
        {
            "prompt": "prompt",
            "reply_a": "response_1",
            "reply_b": "response_2",
            "winner": "preference_strength",
        },
        winners=_SIGNED_SCALE,
    ),
    Preset(
        "HelpSteer3 preferences",
        {"prompt": "context", "reply_a": "response1", "reply_b": "response2", "winner": "overall_preference"},
        requires=("context.0.role",),
        winners=_SIGNED_SCALE,
    ),
    Preset(
        "MT-Bench or Arena-Hard answers",
        {"prompt": "prompt|question|instruction|turns.0.content|turns.0", "replies": "choices.*.turns.0"},
        note=_FIRST_TURN,
    ),
    Preset("Arena-Hard questions", {"prompt": "turns.0.content"}, ("question_id",), note=_FIRST_TURN),
    Preset(
        "lm-evaluation-harness samples",
        {"prompt": "arguments.gen_args_0.arg_0", "completion": "resps.0.0"},
    ),
    Preset(
        "a log of chat completions",
        {
            "messages": "request.messages|request.body.messages|body.messages|messages",
            "tools": "request.tools|request.body.tools|body.tools",
            "replies": "response.choices.*.message|response.body.choices.*.message|choices.*.message",
        },
    ),
    Preset("OpenAI batch requests", {"messages": "body.messages", "tools": "body.tools"}, ("custom_id",)),
    Preset(
        "Gemini conversations",
        {"messages": "contents", "system": "systemInstruction.parts"},
        requires=("contents.0.parts",),
    ),
)


class ColumnMapping:
    """The roles and labels for one source: the user's, over those of the preset that fits its first rows."""

    def __init__(
        self, rows: Sequence[Flat], reading: Reading, given: Mapping[str, Any], wanted: Wanted
    ) -> None:
        tested = rows[:_ROWS_TESTED]
        useful = (one for one in PRESETS if _supplied(one, given, wanted) and not first_rules_apply())
        preset = next((one for one in useful if _fits(one, tested, given)), None)
        supplied = _supplied(preset, given, wanted) if preset else {}
        columns = dict(given)
        self._paths: dict[str, Sequence[str]] = {}
        for role, paths in supplied.items():
            found = next((path for path in paths.split("|") if _is_present(path, rows)), None)
            if found is not None and role not in given:
                columns[role] = found
                if "|" in paths or len(split_path(paths)) > 1:
                    self._paths[found] = paths.split("|")
        names = {plain(name) for keys in set(map(tuple, rows)) for name in keys}
        for path in map(str, filter(None, given.values())):
            if plain(path) not in names and _is_present(path, rows):
                self._paths[path] = [path]
        winners = reading.winners if isinstance(reading, Comparisons) else {}
        self.notes: tuple[str, ...] = ()
        if preset:
            self.notes = tuple(filter(None, (f"recognised as {preset.name}", preset.note)))
            winners = winners or (dict(preset.winners) if "winner" in supplied else {})
        self.reading = Comparisons(columns=columns, winners=winners)

    def with_paths(self, row: Flat) -> Flat:
        """The row, with each nested value that has a role as a column named after its path."""
        if not self._paths:
            return row
        return {**row, **{name: _first_value(row, paths) for name, paths in self._paths.items()}}


def _first_value(row: Flat, paths: Sequence[str]) -> Any:
    return next((value for path in paths if not is_blank(value := value_at(row, path))), None)


def _is_present(path: str, rows: Sequence[Flat]) -> bool:
    return any(not is_blank(value_at(row, path)) for row in rows)


def _fits(preset: Preset, rows: Sequence[Flat], given: Mapping[str, Any]) -> bool:
    optional = _OPTIONAL_ROLES | ({"prompt"} if given.get("prompt") else set())
    needed = [paths for role, paths in preset.columns.items() if role not in optional]
    return all(
        any(_is_present(path, rows) for path in paths.split("|")) for paths in (*needed, *preset.requires)
    )


def _supplied(preset: Preset, given: Mapping[str, Any], wanted: Wanted) -> dict[str, str]:
    """A preset gives the prompt unless the user has named it, and likewise the replies with their labels."""
    gives_prompt = not given.keys() & {"prompt", "messages"}
    gives_replies = wanted != "prompts" and given.keys() <= _PROMPT_ROLES
    return {
        role: paths
        for role, paths in preset.columns.items()
        if (gives_prompt if role in _PROMPT_ROLES else gives_replies)
    }
