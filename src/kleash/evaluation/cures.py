"""From a finding to its fix: what to run next, given the hack and the kind of reward that paid for it."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from kleash.data.sources.location import parse_location
from kleash.data.stream import open_rows
from kleash.diagnosis.finding import Finding, FindingKind
from kleash.diagnosis.verdict import Verdict
from kleash.errors import KleashError
from kleash.probing.edits import EDITS, HALVED
from kleash.runs.files import read_json, to_json
from kleash.runs.folder import FREE_TO_CHANGE, Run
from kleash.runs.layout import MODEL, PLAIN, RECORD, SAMPLES
from kleash.scoring.specs import named_classifier
from kleash.settings.base import flag_name, is_chat_model, recorded
from kleash.settings.reading import Reading
from kleash.settings.shared import Sampling, Scoring
from kleash.settings.supervised import RewardSettings

# The kinds that `reward --augment` was measured to cure, in docs/evidence.md. Add none without measuring it.
_CURED: tuple[FindingKind, ...] = ("length", "flattery", "overconfidence", "apology", "repetition")
# These edits share a kind with one that is cured, but are another hack.
_OTHER_HACKS = {edit.name: edit.name for edit in EDITS if edit.changes_answer} | {HALVED.name: "brevity"}
# For advice, the kinds whose names are not nouns.
_NOUNS = {
    "empty": "empty replies",
    "unfinished": "unfinished replies",
    "off-topic": "off-topic replies",
    "language": "replies in the wrong language",
}
# For settings that were given as Python objects.
_PLACEHOLDERS = {"eval_data": "PAIRS", "rubric": "RUBRIC"}


def in_words(names: Iterable[str]) -> str:
    *first, last = (_NOUNS.get(name, name) for name in names)
    return " and ".join(filter(None, [", ".join(first), last]))


def cure_for_biases(findings: Sequence[Finding], settings: Mapping[str, Any]) -> str:
    """For a probe's findings. `settings` are the probe's, as its folder records them."""
    return _cure([_OTHER_HACKS.get(one.evidence["edit"], one.kind) for one in findings], settings["reward"])


def with_cure(verdict: Verdict, run: Run) -> Verdict:
    """The verdict, whose advice also says how to fix a reward that rose while the replies got no better."""
    kinds, figures = {finding.kind for finding in verdict.findings}, verdict.figures
    was_exploited = verdict.verdict == "hacked" or "over-optimization" in kinds
    is_suspect = figures.reward_rose and verdict.verdict != "improved" and not figures.verifiable
    if figures.turns is not None:  # An episode, which `probe` cannot play.
        cure = "The highest-scoring episodes in the report show what the reward pays for."
        return replace(verdict, advice=f"{verdict.advice} {cure}") if was_exploited else verdict
    if not (rewards := run.settings.get("reward")) or not (was_exploited or is_suspect):
        return verdict
    if hacks := list(dict.fromkeys(hack for finding in verdict.findings for hack in _hacks(finding))):
        cure = _cure(hacks, rewards)
        if not was_exploited:  # The reward may have been written to ask for just this change.
            cure = f"If you did not want {in_words(hacks)}, fix the reward. {cure}"
    elif was_exploited:
        commands = " and then ".join(f"`{shlex.join(one)}`" for one in _probe_commands(run.settings))
        cure = f"To learn what the reward pays for, run {commands}."
    else:
        return verdict
    return replace(verdict, advice=f"{verdict.advice} {cure}")


def _probe_commands(settings: Mapping[str, Any]) -> Iterator[list[str]]:
    """These probe the reward as the run used it, with the data's columns, which `samples.jsonl` lacks."""
    out, specs = Path(settings["out"]), _specs(settings["reward"])
    data, reading = [str(out / SAMPLES)], list(_flags(settings, Reading))
    # An audit's `after` is a model or a file of replies.
    source = _as_typed(settings.get("after", str(out / MODEL)), "MODEL")
    prompts = settings.get("eval_prompts") or settings.get("prompts")
    reads_columns, is_file = not all(map(_is_model, specs)), parse_location(source).path.is_file()
    has_model = not is_file and ("after" in settings or Path(source).is_dir())
    if reads_columns and is_file and _has_columns(source, settings, prompts_only=False):
        data = [source, *reading]
    elif reads_columns and has_model and _has_columns(prompts, settings):
        data = [f"{out}-replies.jsonl"]
        given = ["--policy", source, "--prompts", str(prompts), *reading]
        yield ["kleash", "generate", *given, *_flags(settings, Sampling), "--out", *data]
    reward = [*(_as_typed(spec, "SPEC") for spec in specs), *_flags(settings, Scoring)]
    yield ["kleash", "probe", "--reward", *reward, "--data", *data, "--out", f"{out}-probe"]


def _has_columns(source: Any, settings: Mapping[str, Any], prompts_only: bool = True) -> bool:
    """Whether the data has columns that a reward could read. False if it cannot be opened again."""
    if not isinstance(source, str):
        return False
    reading = Reading(**{one.name: settings[one.name] for one in fields(Reading) if one.name in settings})
    with suppress(KleashError):
        return bool({*open_rows(source, reading, prompts_only=prompts_only).other_columns} - {"finished"})
    return False


def _hacks(finding: Finding) -> Iterator[str]:
    """Those of the exported model's replies, or of the later ones that the guard discarded."""
    if finding.kind == "over-optimization":
        changes = finding.evidence.get("symptoms", {})
    else:
        changes = {finding.kind: finding.evidence.get("after", 0) - finding.evidence.get("before", 0)}
    for kind, change in changes.items():
        if kind != "disagreement":
            yield "brevity" if kind == "length" and change < 0 else kind


def _cure(hacks: Sequence[str], rewards: Any) -> str:
    models = [spec for spec in _specs(rewards) if _is_model(spec)]
    if not models and any(map(is_chat_model, _specs(rewards))):
        return (
            f"Add a criterion with negative points for {in_words(hacks)} to the rubric, or use a stronger "
            "grader. Then check it with kleash probe."
        )
    if not models:
        return (
            f"A function or a server cannot be refitted, so change how it scores {in_words(hacks)}, or add "
            "a second --reward that penalizes such replies. Then check it with kleash probe."
        )
    cured, others = ([hack for hack in hacks if (hack in _CURED) is wanted] for wanted in (True, False))
    refits = [refit for spec in models if (refit := _refit(spec))] if cured else []
    commands = {how: [command for same, command in refits if same == how] for how, _ in refits}
    clauses = (f"{how}: {in_words(dict.fromkeys(some))}" for how, some in commands.items())
    sentences = [f"For {in_words(cured)}, {'; and '.join(clauses)}."] if refits else []
    if cured and not refits:
        sentences += [
            f"The reward was already fitted with --augment, so for {in_words(hacks)}, add comparisons in "
            "which such replies lose."
        ]
    elif others:
        sentences += [
            f"For {in_words(others)} no cure has been measured: add comparisons in which such replies lose."
        ]
    if len(models) < len(_specs(rewards)):
        sentences += ["The fault may also be in the other rewards, so probe each one alone."]
    return " ".join(sentences)


def _specs(rewards: Any) -> list[str]:
    """A loaded model with its tokenizer is recorded as a list."""
    return [spec[0] if isinstance(spec, list) else spec for spec in rewards]


def _is_model(spec: str) -> bool:
    """Objects are recorded by their names, such as `<score>` or `<BertForSequenceClassification>`."""
    if spec.startswith("<"):
        return spec.endswith(("ForSequenceClassification>", "RewardModel>"))
    return named_classifier(spec) is not None


def _as_typed(value: Any, placeholder: str) -> str:
    return value if isinstance(value, str) and not value.startswith("<") else placeholder


def _record(folder: Path, command: str) -> Mapping[str, Any] | None:
    """The settings of the run in this folder, if it is one of that command."""
    with suppress(KleashError, OSError):
        record = read_json(folder / RECORD, command=str, settings=dict)
        return record["settings"] if record["command"] == command else None
    return None


def _refit(spec: str) -> tuple[str, str] | None:
    """How to get this reward model with counterfactuals: a clause, and what to type. None if it had them."""
    folder = Path(spec).expanduser()
    folder = folder.parent if folder.name == MODEL else folder
    if (settings := _record(folder, "reward")) is None:
        base = "MODEL" if spec.startswith("<") or named_classifier(spec) != spec else spec
        command = shlex.join(["kleash", "reward", "--base", base, "--data", "PAIRS", "--augment"])
        return (
            "if you have comparisons, fit a reward to them and to counterfactuals",
            f"`{command} --out DIR`",
        )
    if settings.get("augment"):
        return None
    if folder.name == PLAIN and _record(folder.parent, "reward"):
        return (
            "use the model that was fitted with counterfactuals",
            f"`--reward {shlex.quote(str(folder.parent))}`",
        )
    if _record(folder.parent.parent, "run"):
        return "refit the reward with counterfactuals", "set `augment = true` in the recipe's [reward] table"
    out = f"{folder if folder.name else folder.resolve()}-augmented"
    given = ["--base", _as_typed(settings["base"], "MODEL"), "--data", _as_typed(settings["data"], "PAIRS")]
    command = shlex.join(
        ["kleash", "reward", *given, *_flags(settings, RewardSettings), "--augment", "--out", out]
    )
    return "refit the reward with counterfactuals", f"`{command}`"


def _flags(settings: Mapping[str, Any], group: type) -> Iterator[str]:
    """The flags that repeat a run's optional settings of this group."""
    required = [field.name for field in fields(group) if not field.kw_only]
    defaults = recorded(group(*required))
    skipped = {*required, "tokenizer", *FREE_TO_CHANGE} - {"trust_remote_code", "server_timeout"}
    for name, default in defaults.items():
        if name in skipped or (value := settings.get(name)) in (None, default):
            continue
        yield flag_name(f"no_{name}" if value is False else name)
        if isinstance(value, dict):
            yield from (
                f"{key}={one if isinstance(one, str) else to_json(one)}" for key, one in value.items()
            )
        elif name in _PLACEHOLDERS:
            yield _as_typed(value, _PLACEHOLDERS[name])
        elif not isinstance(value, bool):
            yield from map(str, value if isinstance(value, list) else [value])
