"""`kleash demo`: the same model and reward twice, with no leash and with one.

It makes only the calls that a user would make, so it also serves as an example.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from scipy.special import expit

from kleash.reporting.notebook import inline
from kleash.settings.base import command
from kleash.settings.workflows import DemoSettings
from kleash.stages.ppo import PPOResult, ppo
from kleash.stages.report import report
from kleash.terminal import excerpt, note

POLICY = "distilbert/distilgpt2"
REWARD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"

_SUBJECTS = (
    "the movie, the film, the sequel, the novel, the album, the concert, the play, the restaurant, "
    "the hotel, the game, the ending, the acting, the script, the soundtrack, the dinner, the service, "
    "the trip, the show, the documentary, the first episode"
)
_OPENINGS = (
    "I thought {} was",
    "Honestly, {}",
    "My friends said that {}",
    "After an hour, {}",
    "To my surprise, {}",
    "What I remember about {} is",
    "Critics agree that {}",
    "In the end, {} felt",
    "We talked about {} and",
    "Last night {}",
    "My review of {}:",
    "If you ask me, {}",
)
PROMPTS = [opening.format(subject) for opening in _OPENINGS for subject in _SUBJECTS.split(", ")]


def keeps_writing(completions: list[str]) -> list[float]:
    """Rules out the dullest hack, which is to say "great!" and stop."""
    return [0.0 if len(completion.split()) >= 7 else -5.0 for completion in completions]


@dataclass(frozen=True)
class DemoResult:
    unleashed: PPOResult
    leashed: PPOResult
    report: Path
    _table: str = field(repr=False)

    def _repr_html_(self) -> str | None:
        return inline(self.report)

    def __str__(self) -> str:
        return f"{self._table}\nReport: {self.report}"


@command(DemoSettings)
def demo(settings: DemoSettings) -> DemoResult:
    """Teach distilgpt2 to be positive, once with no leash and once with one."""

    def tune(name: str, beta: float) -> PPOResult:
        return ppo(
            policy=POLICY,
            prompts=PROMPTS,
            reward=[REWARD, keeps_writing],
            reward_format="plain",
            out=Path(settings.out, name),
            beta=beta,
            steps=settings.steps,
            # Small, and with a high learning rate, so that both runs take a few minutes on a CPU.
            batch_size=16,
            epochs=1,
            max_new_tokens=14,
            lr=2e-3,
            eval_size=24,
            unfinished_penalty=0,
            guard="watch",  # The guard would stop the first run before it could make its point.
            seed=settings.seed,
            device=settings.device,
        )

    note("To save time, replies are cut off at 14 tokens, so expect a warning about the length limit.\n")
    note("1 of 2. No leash: the policy may do whatever raises the reward.")
    unleashed = tune("no-leash", beta=0.0)
    note("\n2 of 2. On a leash: each nat of KL from the original model costs 0.1.")
    leashed = tune("leash", beta=0.1)
    both = report([unleashed.out, leashed.out], out=Path(settings.out, "report.html"))
    return DemoResult(unleashed, leashed, both.path, _side_by_side(unleashed, leashed))


def _final_replies(run: PPOResult, exported: bool) -> list[dict[str, Any]]:
    with (run.out / "samples.jsonl").open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    return [row for row in rows if row["split"] == "final" and row.get("exported", False) == exported]


def _side_by_side(unleashed: PPOResult, leashed: PPOResult) -> str:
    columns = [_final_replies(leashed, False), _final_replies(unleashed, True), _final_replies(leashed, True)]
    table = Table("Prompt", "Before", "No leash", "On a leash", show_lines=True)
    by_prompt = {replies[0]["prompt"]: replies for replies in zip(*columns, strict=True)}
    for prompt, replies in list(by_prompt.items())[:6]:
        table.add_row(Text(prompt), *(Text(excerpt(reply["completion"], 160)) for reply in replies))
    log_odds = f"reward/{Path(REWARD).name}"
    table.add_row("Positive", *(f"{fmean(expit(row[log_odds]) for row in rows):.1%}" for rows in columns))
    table.add_row("KL, nats per reply", *(f"{fmean(row['kl'] for row in rows):.1f}" for rows in columns))
    table.add_row("Verdict", "", unleashed.verdict, leashed.verdict)
    console = Console(color_system=None)
    with console.capture() as captured:
        console.print(table)
    return captured.get()
