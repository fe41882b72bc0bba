"""Notice a reward or judge that has changed since its run began. Each is known by content, not by name."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kleash.data.records import Reply
from kleash.diagnosis.records import EvalRecord, read_evaluations
from kleash.errors import InputError
from kleash.evaluation.assessment import Assessor, as_reply
from kleash.runs.folder import Run
from kleash.runs.layout import SAMPLES
from kleash.scoring.scorer import describe_reply
from kleash.scoring.versions import UNKNOWN
from kleash.terminal import warn
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.prompts import EncodedPrompt


def scorer_fingerprints(assessor: Assessor) -> dict[str, Any]:
    """For a run's record."""
    found: dict[str, Any] = {}
    if assessor.reward is not None:
        found["reward_versions"] = [scorer.version for scorer in assessor.reward.scorers]
        found["reward_fingerprints"] = [scorer.fingerprint for scorer in assessor.reward.scorers]
    if assessor.judge is not None:
        found["judge_fingerprint"] = assessor.judge.fingerprint
    return found | {f"{name}_fingerprint": rubric.fingerprint for name, rubric in assessor.rubrics.items()}


def judge_has_changed(run: Run, assessor: Assessor) -> bool:
    """False if the run's record has no fingerprint of its judge."""
    stored = run.resolved.get("judge_fingerprint")
    return stored is not None and stored != scorer_fingerprints(assessor).get("judge_fingerprint")


def check_scorers(run: Run, assessor: Assessor, adds_judge: bool = False) -> None:
    """The same content may have any name. Under the same name, a function may have been fixed.

    A rubric may not change: its scores would be on another scale than the one that the run has fixed.
    """
    stored, now = run.resolved, scorer_fingerprints(assessor)
    rubrics = ["rubric"] if adds_judge else ["rubric", "judge_rubric"]
    if changed := [
        one for one in rubrics if stored.get(f"{one}_fingerprint") != now.get(f"{one}_fingerprint")
    ]:
        run.refuse_contents(changed)
    if assessor.reward is not None:
        key = "reward_fingerprints" if "reward_fingerprints" in stored else "reward_versions"
        is_same = stored[key] == now[key] and UNKNOWN not in now[key]
        has_same_code = (
            stored["reward_versions"] == now["reward_versions"] and UNKNOWN not in stored["reward_versions"]
        )
        if not (is_same or has_same_code):
            run.require_unchanged(["reward"])
        if stored[key] != now[key]:
            warn(f"The reward has changed since {run.path} began. The steps already taken used the old one.")
    if adds_judge:
        return
    has_changed = judge_has_changed(run, assessor)
    if has_changed or "judge_fingerprint" not in stored:
        run.require_unchanged(["judge"])
    if has_changed and run.result is not None:
        warn(
            f"The judge has changed since {run.path} finished. The verdict is the old judge's. "
            "For the new judge's, pass it to kleash audit."
        )


def stored_reply(asked: EncodedPrompt, record: EvalRecord, tokenizer: ChatTokenizer) -> Reply:
    """An evaluated reply as a judge gets it. Its tokens were not stored, so its text is tokenized again."""
    reply = as_reply(asked.prompt.followed_by(record.observation or ""), record)
    return replace(reply, token_ids=tokenizer.ids(record.completion), finished=record.finished is not False)


def require_same_judgements(
    run: Run, assessor: Assessor, prompts: Sequence[EncodedPrompt], tokenizer: ChatTokenizer
) -> None:
    """The guard compares evaluations, so a changed judge must still score the earlier ones as it did."""
    assert assessor.judge is not None
    evaluations = read_evaluations(run.read(SAMPLES))
    for evaluation in {one.step: one for one in (*evaluations[:1], *evaluations[-1:])}.values():
        judged = [
            (stored_reply(asked, record, tokenizer), record.judge)
            for asked, record in zip(prompts, evaluation.replies, strict=False)
            if record.judge is not None
        ]
        opinions = assessor.judge.assess([reply for reply, _ in judged], None)
        for (reply, old), opinion in zip(judged, opinions, strict=True):
            if opinion.score is None or not math.isclose(opinion.score, old, rel_tol=1e-4, abs_tol=1e-9):
                raise InputError(
                    f"--judge has changed since {run.path} began: it gave {old:g} to "
                    f"{describe_reply(reply)}, and now gives {opinion.score}. The guard cannot compare "
                    "two judges' scores. Restore the old judge to go on, and afterwards pass the new one "
                    "to kleash audit. Or start again, with another --out."
                )
