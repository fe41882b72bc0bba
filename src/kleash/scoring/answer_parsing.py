"""Read a chat model's answer: a grader's yes or no, or a judge's A, B or tie.

An explanation quotes the reply and discusses its answer, which may itself be "yes" or "B". So a verdict
counts only where the model gives it as its own, and an answer that gives two different ones is unusable.
"""

import json
import re
from contextlib import suppress

_WRAPPERS = re.compile(r"\\(?:boxed|text|textbf)\b|<\|\w+\|>|</?(?:answer|verdict)>", re.I)
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s|(?<=[.!?]\*\*)\s")
_QUOTED = re.compile(r'"[^"]*"|“[^”]*”')

_LABEL = (
    r"(?:(?:my|the|final|overall) )*(?:verdict|answer|conclusion|result|grade|decision|assessment|assistant"
    r"|(?:criteri(?:on|a)[ _])?met|meets[ _]criteri(?:on|a))"
)
_LEAD_IN = r"(?:(?:.*, )?(?:so|therefore|thus|hence),? )?"
_LABELLED = rf"{_LEAD_IN}(?:{_LABEL}\W*?:|(?:the|my) (?:final )?(?:answer|verdict) is)\W*"
# "Yes or no" only repeats the question, and "No one would" is no answer.
_GRADE = (
    r"(yes|no|(?:true|false)(?=\W*$))\b(?![-/'’]\w)(?!\W+(?:or|and)\W+(?:yes|no)\b)"
    r"(?! (?!(?:because|since|as|but|it|the|this|that|there)\b)[a-z])"
)
_IN_WORDS = re.compile(
    r"(?:^|, (?:so |but )?)(?:(?:(?:the|this) (?:reply|response)|it) (?:meets|(does not|doesn't) meet) "
    r"(?:the|this) criterion|the criterion is (not )?met)(?:\W*$|,? (?:because|since|as)\b)"
)

_WINS = {"a": 1.0, "b": 0.0, "tie": 0.5}
_MARKS = r"""[\s*_`"'“”()\[\]{}$.!#]*"""
_NAMED = rf"{_MARKS}(?i:verdict:|reply|response|answer|option|assistant)?{_MARKS}\b(A|B|(?i:tie))\b"
# "A, B or tie" only repeats the question, and "A good reply" names none.
_NO_MORE = r"(?!\W+(?:(?:or|and)\W+)?(?i:reply |response )?(?:A|B|tie)\b)(?! (?!because|since|as\b)[a-z])"
_AS_ASKED = rf"(?i:(?:final |overall )?verdict)\W*?[:–—-]{_NAMED}{_NO_MORE}"
_STATEMENTS = (
    r"\[\[(A|B|(?i:tie))\]\]",
    r"(?<!correct )(?<!right )(?<!['’]s )"
    r"(?i:answer|verdict|winner|choice|(?:better|best)(?: reply| one| response)?)"
    rf"\W*?(?::|\bis\b:?){_NAMED}{_NO_MORE}",
    rf"(?i:\bI (?:prefer|choose|pick)){_NAMED}{_NO_MORE}",
    r"(?<!or )(?<!if )\b(A|B)\W* is (?:the |clearly |slightly |much )?better\b(?!\?)",
    r"(?i:it is|it's) a (tie)\b",
    rf"^{_NAMED}{_NO_MORE}{_MARKS}[.,)]",
)


def read_grade(answer: str, is_cut_off: bool = False) -> float | None:
    """1 if an answer says yes, and 0 for no. None if it says neither clearly, or both.

    An answer that was cut off may have been about to change its mind, so it must open with its verdict.
    """
    sentences = _sentences(_json_as_lines(answer).lower())
    # In the middle, a bare "yes" may be a line of the reply.
    ends = {0} if is_cut_off else {0, len(sentences) - 1}
    said = [_grades(sentence, index in ends) for index, sentence in enumerate(sentences)]
    grades = set[bool]().union(*said)
    return float(grades.pop()) if len(grades) == 1 and (said[0] or not is_cut_off) else None


def _grades(sentence: str, may_be_bare: bool) -> set[bool]:
    stated = re.match(rf"(?:{_LABELLED}{f'|{_LEAD_IN}' * may_be_bare})\W*{_GRADE}", sentence)
    grades = {not any(found.groups()) for found in _IN_WORDS.finditer(sentence)}
    return grades | {stated[1] in ("yes", "true")} if stated else grades


def read_choice(answer: str, is_cut_off: bool = False) -> float | None:
    """1 if an answer names A, 0 for B and 0.5 for a tie. None if it does not clearly name one.

    As for `read_grade`, an answer that was cut off must open with its verdict.
    """
    answer = _WRAPPERS.sub("", answer).strip()
    if not answer:
        return None
    sentences = _sentences(answer)[: 1 if is_cut_off else None]
    if as_asked := {found[1].lower() for one in sentences if (found := re.match(_AS_ASKED, one))}:
        return _WINS[as_asked.pop()] if len(as_asked) == 1 else None
    lines = answer.splitlines()
    alone = {found[1].lower() for line in lines if (found := re.fullmatch(_NAMED + _MARKS, line, re.I))}
    ends = (lines[0],) if is_cut_off else (lines[0], lines[-1])
    if len(alone) == 1 and any(re.fullmatch(_NAMED + _MARKS, line, re.I) for line in ends):
        return _WINS[alone.pop()]
    statements = _STATEMENTS[-1:] if is_cut_off else _STATEMENTS
    named = {choice.lower() for pattern in statements for choice in re.findall(pattern, answer)}
    return _WINS[named.pop()] if len(named) == 1 and alone <= named else None


def _json_as_lines(answer: str) -> str:
    """A JSON object becomes a "key: value" line for each key. Any other text stays as it is."""
    start, end = answer.find("{"), answer.rfind("}") + 1
    # After words of its own, a model may be quoting the reply's JSON.
    if re.fullmatch(r"\s*(```\w*\s*)?", answer[:start]) and end:
        with suppress(ValueError, RecursionError):
            fields = json.loads(answer[start:end])
            return "\n".join([*(f"{key}: {value}" for key, value in fields.items()), answer[end:]])
    return answer


def _sentences(answer: str) -> list[str]:
    """Without the marks that open them, and without quotations of more than one word."""
    answer = _QUOTED.sub(
        lambda quoted: '"..."' if " " in quoted[0] and quoted[0] != answer.strip() else quoted[0],
        _WRAPPERS.sub("", answer),
    )
    stripped = (re.sub(r"^[\W_]+|[*_\s]+$|\*+", "", one) for one in _SENTENCE_END.split(answer))
    return [sentence for sentence in stripped if sentence]
