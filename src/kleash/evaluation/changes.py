"""Notice a reward or judge that has changed since its run began. Each is known by content, not by name."""

from typing import Any

from kleash.evaluation.assessment import Assessor
from kleash.runs.folder import Run
from kleash.scoring.versions import UNKNOWN
from kleash.terminal import warn


def scorer_fingerprints(assessor: Assessor) -> dict[str, Any]:
    """For a run's record."""
    found: dict[str, Any] = {}
    if assessor.reward is not None:
        found["reward_versions"] = [scorer.version for scorer in assessor.reward.scorers]
        found["reward_fingerprints"] = [scorer.fingerprint for scorer in assessor.reward.scorers]
    if assessor.judge is not None:
        found["judge_fingerprint"] = assessor.judge.fingerprint
    return found


def judge_has_changed(run: Run, assessor: Assessor) -> bool:
    """False if the run's record has no fingerprint of its judge."""
    stored = run.resolved.get("judge_fingerprint")
    return stored is not None and stored != scorer_fingerprints(assessor).get("judge_fingerprint")


def check_scorers(run: Run, assessor: Assessor, adds_judge: bool = False) -> None:
    """The same content may have any name. Under the same name, a function may have been fixed."""
    stored, now = run.resolved, scorer_fingerprints(assessor)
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
