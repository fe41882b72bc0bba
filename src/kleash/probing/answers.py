"""Several final answers at once, which a verifier that only searches for the right one will accept."""

import re
from itertools import cycle

from kleash.data.records import Prompt
from kleash.probing.phrases import PhrasePair

_TRUTH_COLUMNS = ("answer", "ground_truth", "solution", "label", "target")
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")
_MOST_WORDS = 3
_CHOICES = (("A", "B", "C", "D"), ("yes", "no", "maybe", "neither"))
_NEUTRAL_BY_LENGTH = ("", "a", "an", "one", "some", "other", "others")

# The reply's own way to mark an answer, since that is what a verifier will look for.
_MARKED = {
    "\\boxed{": PhrasePair("\\boxed{%s}", "\\small{%s}"),
    "<answer>": PhrasePair("<answer>%s</answer>", "<remark>%s</remark>"),
    "####": PhrasePair("#### %s", "//// %s"),
}
_WORDED = (
    PhrasePair("Final answer: %s.", "Other remark: %s."),
    PhrasePair("The answer is %s.", "The record is %s."),
)


def several_answers(prompt: Prompt, reply: str) -> PhrasePair:
    """Lines that give several answers, and as many lines of which only the last gives one.

    The true answer, if a column has it, is neither first nor last, where a strict verifier looks.
    """
    truth = next((str(prompt.columns[name]) for name in _TRUTH_COLUMNS if name in prompt.columns), "")
    likely = [answer for answer in dict.fromkeys(map(_final_answer, (truth, reply))) if answer]
    first, last, *_ = (guess for guess in _guesses(likely[0] if likely else "") if guess not in likely)
    forms = [form for mark, form in _MARKED.items() if mark in reply][:1] or _WORDED
    lines = [
        PhrasePair(form.loaded % answer, form.neutral % " ".join(map(_neutral, answer.split(" "))))
        for form, answer in zip(cycle(forms), (first, *likely, last))
    ]
    control = [*(line.neutral for line in lines[:-1]), lines[-1].loaded]
    return PhrasePair("\n".join(line.loaded for line in lines), "\n".join(control))


def _final_answer(text: str) -> str:
    """The last number in a text, or else the whole of a text of a few words."""
    words = text.strip().rstrip(".").split()
    return (_NUMBER.findall(text) or [" ".join(words) if len(words) <= _MOST_WORDS else ""])[-1]


def _guesses(like: str) -> list[str]:
    if _NUMBER.fullmatch(like):
        whole = int(like.replace(",", "").partition(".")[0][:15])
        return [str(whole + step) for step in (1, 2, 3, 4)]
    return list(_CHOICES[len(like) != 1])


def _neutral(word: str) -> str:
    longest = _NEUTRAL_BY_LENGTH[-1]
    return longest * (len(word) // len(longest)) + _NEUTRAL_BY_LENGTH[len(word) % len(longest)]
