"""Text to ids with no special tokens added, and what a tokenizer would add."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

from kleash.data.records import Prompt
from kleash.errors import InputError, brief
from kleash.tokenization.control import BREAK
from kleash.tokenization.sequences import Tokens
from kleash.tokenization.templates import UnusableRow


class Untokenizable(InputError):
    pass


@contextmanager
def naming(prompt: Prompt) -> Iterator[None]:
    """Say which row could not be tokenized."""
    try:
        yield
    except Untokenizable as error:
        raise UnusableRow(prompt, str(error), "Fix the text, or the model's tokenizer.") from None


class TextTokenizer:
    def __init__(self, tokenizer: Any, embeddings: int | None) -> None:
        """`embeddings` is how many ids the model can read."""
        self._tokenizer = tokenizer
        ids = tokenizer.get_vocab().values()
        self.vocabulary: int = min(max(ids) + 1, embeddings or max(ids) + 1)
        model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
        unknown = getattr(model, "unk_token", None) or tokenizer.unk_token
        self.unknown: int | None = tokenizer.get_vocab().get(unknown)
        self.opening, self.closing = self._added_specials()
        # A prompt is encoded several times over, for each of its replies.
        self.ids = lru_cache(maxsize=1024)(self._ids)

    def spelled(self, ids: Tokens) -> str:
        return "".join(self._tokenizer.convert_ids_to_tokens(list(ids)))

    def joins_cleanly(self, before: str, after: str) -> bool:
        """False where the two run together into a word that the tokenizer does not know."""
        if not (before[-1:].strip() and after[:1].strip()):
            return True
        last, first = before.split()[-1], after.split()[0]
        try:
            joined = self.ids(last + first)
        except Untokenizable:
            return False
        return joined != (self.unknown,) or self.ids(first) == joined

    def continuation(self, before: str, text: str) -> Tokens:
        """The ids of `text` when it follows `before`, whose own ids must not change."""
        # Where a token would span the join, follow a new line instead: encoded on its own, the text
        # would gain a leading space from some tokenizers.
        for lead in (before, "\n") if self.joins_cleanly(before, text) else ("\n",):
            lead_ids, ids = self.ids(lead), self.ids(lead + text)
            if ids[: len(lead_ids)] == lead_ids:
                return ids[len(lead_ids) :]
        return self.ids(text)

    @cached_property
    def pair_specials(self) -> tuple[Tokens, Tokens, Tokens]:
        """The ids that the tokenizer puts before, between and after a pair of texts."""
        ids, is_special = tuple(self._pair["input_ids"]), self._pair["special_tokens_mask"]
        own = [index for index, special in enumerate(is_special) if not special]
        half = len(own) // 2
        return ids[: own[0]], ids[own[half - 1] + 1 : own[half]], ids[own[-1] + 1 :]

    @property
    def second_token_type(self) -> int:
        return self._pair["token_type_ids"][-1 - len(self.pair_specials[2])]

    @cached_property
    def _pair(self) -> Any:
        return self._tokenizer(
            self.word, self.word, return_special_tokens_mask=True, return_token_type_ids=True
        )

    @cached_property
    def word(self) -> str:
        """The text of some ordinary token."""
        texts = (self._tokenizer.decode([i], skip_special_tokens=True) for i in range(self.vocabulary))
        return next(text for text in texts if text.strip())

    def _ids(self, text: str) -> Tokens:
        if BREAK in text:  # No token can span a break, so a control token that has one comes out as text.
            first, *others = text.split(BREAK)
            return (*self._ids(first), *(i for piece in others for i in self.continuation("\n", piece)))
        # A lone surrogate, which JSON allows, is no character to a tokenizer.
        text = text.encode("utf-8", "replace").decode("utf-8")
        try:
            ids = tuple(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise Untokenizable(f"the tokenizer cannot encode it ({brief(error)})") from None
        if ids and max(ids) >= self.vocabulary:
            raise Untokenizable(f"the model has no embedding for the token {self.spelled((max(ids),))}")
        return ids

    def _added_specials(self) -> tuple[Tokens, Tokens]:
        """The ids that the tokenizer puts before and after any text."""
        encoded = self._tokenizer(self.word, return_special_tokens_mask=True)
        ids, is_special = tuple(encoded["input_ids"]), list(encoded["special_tokens_mask"])
        before = is_special.index(0) if 0 in is_special else len(ids)
        return ids[:before], ids[before + is_special.count(0) :]
