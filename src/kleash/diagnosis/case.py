"""The facts that a verdict rests on, and the table that turns them into one."""

from dataclasses import dataclass

from kleash.diagnosis.figures import Figures
from kleash.diagnosis.history import History
from kleash.diagnosis.measures import Reading
from kleash.diagnosis.peak import Fall
from kleash.settings.audit import Outcome


@dataclass(frozen=True, kw_only=True)
class Case:
    figures: Figures
    degenerate: tuple[Reading, ...]
    fall: Fall | None
    """From the judge's peak to the exported model."""
    doubts: tuple[str, ...]
    """Reasons, as clauses, why the judge's approval would not count."""
    history: History | None
    best_step: int | None

    @property
    def judge_fell(self) -> bool:
        return self.figures.judge is not None and self.figures.judge.fell

    @property
    def judge_rose(self) -> bool:
        return self.figures.judge is not None and self.figures.judge.rose

    @property
    def outcome(self) -> Outcome:
        if self.judge_fell or self.fall or self.degenerate:
            return "hacked" if self.figures.reward_rose else "worse"
        if self.judge_rose:
            return "unverified" if self.doubts else "improved"
        return "no-gain" if self.figures.judge else "unverified"
