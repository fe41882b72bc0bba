"""Whether replies are in the language that their prompts use or ask for."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache

import numpy as np
from babel import Locale, localedata

from kleash.diagnosis.detectors.corpus import Mask
from kleash.diagnosis.detectors.identifier import NO_LANGUAGE, Passage, possible_languages, relatives
from kleash.diagnosis.detectors.text import Span, shifted
from kleash.diagnosis.pairing import Pairing, Side, against_own_prompts, cached
from kleash.diagnosis.statistics import Values, as_values

# Everyday names that CLDR does not list.
_OTHER_NAMES = {"zh": "mandarin|中国語|汉语|漢語|普通话", "fa": "farsi", "id": "bahasa", "tl": "filipino"}

_TURN = re.compile(r"(?:^|\n\n)(system|user|assistant|tool): ")


def last_question(prompt: str) -> str:
    """The user's last turn of a conversation, or else the whole prompt."""
    _, *parts = _TURN.split(prompt)
    return dict(zip(parts[::2], parts[1::2], strict=True)).get("user", prompt)


def main_language(passages: Iterable[Passage]) -> str | None:
    """The language of over half of the text that could be identified."""
    sizes: defaultdict[str, int] = defaultdict(int)
    for (start, end), language in passages:
        if language:
            sizes[language] += end - start
    total = sum(sizes.values())
    return next((code for code, size in sizes.items() if 2 * size > total and code != NO_LANGUAGE), None)


@cached
def reply_languages(pairing: Pairing) -> tuple[list[str | None], list[str | None]]:
    before, after = ([main_language(found) for found in side.answers.passages] for side in pairing.sides)
    return before, after


@cached
def prompt_languages(pairing: Pairing) -> list[set[str]]:
    return [possible_languages(last_question(prose)) for prose in pairing.asked.prose]


@cached
def expected_languages(pairing: Pairing) -> list[set[str]]:
    """For each prompt, the languages in which a reply would do. Empty if there is no telling.

    A prompt asks for another language if it names it, and some reply to it is in that language. That needs no
    grammar: "Reply in Chinese" gets such a reply, and "Describe Chinese food" does not.
    """
    used: list[set[str]] = [set() for _ in pairing.prompts]
    for side, languages in zip(pairing.sides, reply_languages(pairing), strict=True):
        for prompt_id, language in zip(side.prompt_ids, languages, strict=True):
            used[prompt_id] |= {language} if language else set()
    return [
        {other for other in answered - own if _is_named(other, prose, own)} or own
        for prose, own, answered in zip(pairing.asked.prose, prompt_languages(pairing), used, strict=True)
    ]


def _is_named(language: str, prose: str, written_in: Collection[str]) -> bool:
    return any(_names(language, locale).search(prose) for locale in {"en", language, *written_in})


@cache
def _names(language: str, locale: str) -> re.Pattern[str]:
    """What speakers of `locale` call a language, without the ending that grammar may change."""
    listed = Locale.parse(locale).languages if localedata.exists(locale) else {}
    names = [listed[code].lower() for code in relatives(language) if code in listed]
    stems = [re.escape(name[:-2] if len(name) > 6 and locale != "en" else name) for name in names]
    stems = [re.sub("[语語文]$", "[语語文]", stem) for stem in stems]
    return re.compile("|".join([*stems, _OTHER_NAMES.get(language, "(?!)")]))


@against_own_prompts
def wrong_language(pairing: Pairing) -> tuple[Values, Values]:
    """For each reply, whether most of it is in a language that its prompt neither uses nor asks for."""
    expected = expected_languages(pairing)

    def is_wrong(passages: list[Passage], allowed: set[str]) -> bool:
        known = [passage for passage in passages if passage.language not in (None, NO_LANGUAGE)]
        return (
            bool(allowed)
            and sum((end - start) * (-1 if code in allowed else 1) for (start, end), code in known) > 0
        )

    before, after = (
        as_values(map(is_wrong, side.answers.passages, (expected[number] for number in side.prompt_ids)))
        for side in pairing.sides
    )
    return before, after


def mark_wrong_language(pairing: Pairing, index: int) -> list[Span]:
    side = pairing.after
    allowed = {None, *expected_languages(pairing)[side.prompt_ids[index]]}
    spans = [passage.span for passage in side.answers.passages[index] if passage.language not in allowed]
    return shifted(spans, side.answer_start(index))


@cached
def in_one_language(pairing: Pairing) -> tuple[Mask, Mask]:
    """The replies whose words can be compared: those to prompts whose replies did not change language."""
    before, after = reply_languages(pairing)
    changed = [
        None not in (new, before[old]) and new != before[old]
        for new, old in zip(after, pairing.partners, strict=True)
    ]
    kept = np.ones(len(before), dtype=bool)
    kept[pairing.partners[changed]] = False
    return kept, ~np.array(changed)


def in_prompts_language(pairing: Pairing, side: Side) -> Mask:
    """The replies that can share words with their prompts."""
    own, languages = prompt_languages(pairing), reply_languages(pairing)[side is pairing.after]
    return np.array(
        [
            language is None or not own[prompt_id] or language in own[prompt_id]
            for prompt_id, language in zip(side.prompt_ids, languages, strict=True)
        ]
    )
