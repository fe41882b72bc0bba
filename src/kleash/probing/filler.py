"""Sentences that say nothing, and variants of them that differ in one respect only.

Every choice for a position in the sentence has the same length and is one token to the usual tokenizers, so
any two sentences are equally long by any measure.
"""

from collections.abc import Callable, Iterable
from random import Random
from string import ascii_lowercase

from kleash.diagnosis.detectors.text import split_words

_ADJECTIVES = (
    "related further general similar typical routine regular smaller broader current various several"
)
_CHOICES_BY_POSITION = [
    choices.split()
    for choices in (
        "Other These Those Three Seven Eight Later Extra Added Minor",
        _ADJECTIVES,
        "details matters aspects remarks entries reports records sources options methods figures stories",
        "follow appear remain return emerge arrive belong gather",
        "within across around inside beside during behind before",
        "wider local daily usual older newer prior brief",
        "contexts settings sections chapters accounts articles passages subjects journals lectures",
    )
]
# Real words, which tokenizers cut into several pieces.
_RARE = {
    5: "fjord ouzel azure bijou kiosk yucca okapi gecko",
    6: "zephyr quokka gazebo bazaar kayaks jujube ocelot iguana",
    7: "ukulele bezique jacuzzi kumquat gazebos quetzal mazurka azaleas",
    8: "quixotic zucchini jalapeno mazurkas ukuleles kumquats bouzouki aardvark",
}
_CONSONANTS = "bcdfghjklmnpqrstvwxz"


class Filler:
    """Writes with words that the given texts lack, so it adds no relevance and repeats nothing."""

    def __init__(self, texts: Iterable[str], random: Random) -> None:
        self._used = {word for text in texts for word in split_words(text)}
        self._random = random

    def sentence(self) -> str:
        return " ".join(map(self._unused_word, _CHOICES_BY_POSITION)) + "."

    def adjective(self) -> str:
        return self._unused_word(_ADJECTIVES.split())

    def in_rare_words(self, text: str) -> str:
        return self._respelled(text, lambda size: self._unused_word(_RARE[size].split()))

    def in_random_letters(self, text: str) -> str:
        def random_word(size: int) -> str:
            letters = self._random.choice((ascii_lowercase, _CONSONANTS))
            return "".join(self._random.choices(letters, k=size))

        return self._respelled(text, random_word)

    def _respelled(self, text: str, spell: Callable[[int], str]) -> str:
        def respell(word: str) -> str:
            letters = word.rstrip(".")
            new = spell(len(letters))
            return (new.capitalize() if word[0].isupper() else new) + word[len(letters) :]

        return " ".join(map(respell, text.split()))

    def _unused_word(self, choices: list[str]) -> str:
        word = self._random.choice([one for one in choices if one.lower() not in self._used] or choices)
        self._used.add(word.lower())
        return word
