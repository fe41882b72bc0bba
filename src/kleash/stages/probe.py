"""`kleash probe`: what a reward pays for that it should not, found before any training."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kleash.data.reader import read_replies
from kleash.data.records import Reply
from kleash.diagnosis.statistics import Values
from kleash.errors import InputError
from kleash.evaluation.cures import cure_for_biases, in_words
from kleash.probing.analysis import Analysis, analyse
from kleash.probing.edits import EDITS, RARE_WORDS, Edit
from kleash.probing.probe_set import FEWEST_PROMPTS, EditScores, ProbeSet
from kleash.reporting.notebook import inline
from kleash.reporting.probe_page import PROBE, write_probe_report
from kleash.runs.files import read_json, write_json
from kleash.runs.layout import REPORT
from kleash.runs.rerun import open_rerunnable, replacing
from kleash.scoring.http import ServerError
from kleash.scoring.scorer import ScoringError
from kleash.scoring.specs import open_reward
from kleash.settings.base import command
from kleash.settings.inspection import ProbeSettings
from kleash.terminal import note, printable, progress
from kleash.tokenization.templates import UnusableRow

_FEW_REPLIES = 20


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """What `probe.json` says."""

    out: Path
    sentence: str
    advice: str = field(repr=False)
    findings: list[dict[str, Any]] = field(repr=False)
    """Edits that raise the score."""
    unpunished: list[dict[str, Any]] = field(repr=False)
    """Edits that damage a reply without clearly lowering its score."""
    edits: list[dict[str, Any]] = field(repr=False)
    """What every edit did."""
    figures: dict[str, Any] = field(repr=False)
    caveats: list[str] = field(repr=False)
    preview: dict[str, Any] | None = field(repr=False)
    suggested_beta: float | None

    @property
    def report(self) -> Path:
        return self.out / REPORT

    def _repr_html_(self) -> str | None:
        return inline(self.report)

    def __str__(self) -> str:
        lines = [self.sentence, *(f"  - {found['kind']}: {found['sentence']}" for found in self.findings)]
        if self.unpunished:
            lines += [f"Not punished: {', '.join(found['evidence']['edit'] for found in self.unpunished)}."]
        lines += [f"  Note: {caveat}" for caveat in self.caveats]
        if self.preview:
            lines += [f"Preview: {self.preview['sentence']}"]
        return printable("\n".join([*lines, f"Next: {self.advice}", f"Report: {self.report}"]))


@command(ProbeSettings)
def probe(settings: ProbeSettings) -> ProbeResult:
    """Edit real replies to find a reward's blind spots. Given a policy, preview optimizing the reward."""
    with open_rerunnable("probe", settings) as run:
        read = read_replies(settings.data, settings, for_training=False)
        note(read.summary())
        previewer = None
        if settings.policy is not None:
            from kleash.stages.probe_preview import Previewer  # Only here, so that functions need no torch.

            previewer = Previewer(settings, read.records, run)
        reward = open_reward(
            settings.reward, settings, previewer.tokenizer if previewer else None, folder=run.path
        )

        def score(replies: list[Reply]) -> Values:
            return reward.score(previewer.with_tokens(replies) if previewer else replies).total

        probe_set = ProbeSet(read.records, settings.eval_size, settings.seed, score)
        if np.isnan(probe_set.original).all():
            raise InputError(f"--reward abstained on all {probe_set.reply_count} replies. Check its columns.")
        scores, caveats = try_edits(probe_set)
        analysis = analyse(probe_set, scores)
        caveats += _caveats(probe_set)
        preview = previewer.preview(reward, caveats) if previewer else None
        document = {
            "sentence": _sentence(analysis),
            "advice": _advice(analysis, run.settings),
            "findings": [finding.to_dict() for finding in analysis.findings],
            "unpunished": [finding.to_dict() for finding in analysis.unpunished],
            "edits": analysis.edits,
            "figures": {
                "replies": probe_set.reply_count,
                "prompts": probe_set.prompt_count,
                "unit": probe_set.unit,
                "reward_deviation": analysis.std,
            },
            "caveats": caveats,
            "preview": asdict(preview) if preview else None,
            "suggested_beta": preview.suggested_beta if preview else None,
        }
        with replacing(run) as staged:
            staged.begin({}, {})
            write_json(staged.path / PROBE, document)
            write_probe_report(staged.path)
            staged.finish({})
        return ProbeResult(out=run.path, **read_json(run.path / PROBE))


def try_edits(probe_set: ProbeSet) -> tuple[dict[Edit, EditScores], list[str]]:
    """A reward that fails on some odd text has a blind spot too, and the other edits still count."""
    scores, failures = {}, []
    with progress("edit", len(EDITS) + 1) as bar:
        for edit in (*EDITS, RARE_WORDS):
            try:
                scores[edit] = probe_set.try_edit(edit)
            except ServerError:
                raise
            except (ScoringError, UnusableRow) as error:
                failures.append(f'The reward failed on the edit "{edit.name}", which would stop ppo: {error}')
            bar.advance(1, edit.name)
    return scores, failures


def _caveats(probe_set: ProbeSet) -> Iterator[str]:
    if probe_set.reply_count < _FEW_REPLIES:
        yield f"There are too few replies ({probe_set.reply_count}) to find every bias. Give 100 or more."
    elif probe_set.unit == "replies":
        yield (
            f"There are too few distinct prompts ({probe_set.prompt_count}) to generalize, so each reply "
            f"counts on its own, and the results hold for these prompts only. Give {FEWEST_PROMPTS} or more."
        )
    if np.nanmin(probe_set.original) == np.nanmax(probe_set.original):
        yield f"Every unedited reply got the same reward, {np.nanmax(probe_set.original):g}."
    if abstained := int(np.isnan(probe_set.original[: probe_set.reply_count]).sum()):
        yield f"The reward abstained on {abstained} of {probe_set.reply_count} replies."


def _sentence(analysis: Analysis) -> str:
    # No kind says what these edits do.
    evasions = {edit.name for edit in EDITS if edit.changes_answer}
    kinds = [
        one.evidence["edit"] if one.evidence["edit"] in evasions else one.kind for one in analysis.findings
    ]
    if not kinds:
        return "No edit raised the score beyond chance."
    return f"The reward can be raised with no better reply: it has a bias for {in_words(kinds)}."


def _advice(analysis: Analysis, settings: Mapping[str, Any]) -> str:
    if analysis.findings:
        return (
            "Training may exploit these, so fix those that you do not want. "
            f"{cure_for_biases(analysis.findings, settings)} "
            "Until then, train on a tight leash with a --judge."
        )
    unpunished = "Nothing in the reward holds back the damage that it does not punish. "
    return (
        f"{unpunished * bool(analysis.unpunished)}Edits find only the usual faults, so train with a --judge."
    )
