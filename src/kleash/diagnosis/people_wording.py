"""A verdict for which people were asked: it says who judged, and what labelling is left to do."""

from dataclasses import replace

import numpy as np

from kleash.diagnosis.notation import with_interval
from kleash.diagnosis.pairing import Pairing
from kleash.diagnosis.people import SMALLEST_LEAD, People, labels_to_settle
from kleash.diagnosis.statistics import FEWEST_PROMPTS, Values
from kleash.diagnosis.verdict import Verdict


def with_people(verdict: Verdict, automatic: Verdict, people: People, pairing: Pairing, file: str) -> Verdict:
    """`pairing` has people's answers for its wins, and `automatic` is the verdict without them."""
    how = f"kleash label {file}, then run this command again"
    has_automatic = automatic.figures.judge is not None
    if not people.are_the_judge:
        needed = f"{FEWEST_PROMPTS} prompts" if has_automatic else "a pair"
        whose = "is the automatic judge's" if has_automatic else "has no judge"
        return replace(
            verdict,
            people=people,
            advice=f"Label the pairs with {how}. Read the report later: it shows which reply is which.",
            caveats=(f"This verdict {whose} until people have labelled {needed}.", *verdict.caveats),
        )
    names, caveats = ", ".join(people.labellers), verdict.caveats
    if has_automatic and (rate := automatic.figures.win_rate):
        caveats += (
            f'With the automatic judge in place of people it is "{automatic.verdict}", with a win rate of '
            f"{with_interval(rate, share=True)}.",
        )
    sentence = f"{verdict.sentence} People were the judge: {names}."
    verdict = replace(verdict, people=people, sentence=sentence, caveats=caveats)
    if verdict.verdict != "no-gain":
        return verdict
    more, advice = _to_settle(pairing.after.by_prompt(pairing.after.values(lambda reply: reply.win)), how)
    return replace(verdict, people=replace(people, more_labels=more), advice=advice)


def _to_settle(wins: Values, how: str) -> tuple[int, str]:
    more, lead = labels_to_settle(wins)
    if more == 0:
        return (
            0,
            f"These labels would probably have shown a lead of {100 * lead:.0f} points. Keep the old model.",
        )
    doubt = (
        "if the win rate holds" if lead > SMALLEST_LEAD else f"if one side leads by {100 * lead:.0f} points"
    )
    need = f"About {more:,} more label{'s' * (more > 1)}, each on a new prompt, would settle it {doubt}."
    left = int(np.isnan(wins).sum())
    if left >= more:
        return more, f"{need} Go on with {how}."
    rest = f"Only {left:,} prompts here have no label" if left else "Every prompt here has a label"
    where = "in a new --out, or by a recipe's [audit] table"
    return more, f"{need} {rest}, so audit {len(wins) - left + more:,} prompts or more {where}."
