"""Text to ids with no special tokens added, and what a tokenizer would add."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from kleash.data.records import Prompt
from kleash.errors import InputError, brief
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

    def _ids(self, text: str) -> Tokens:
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
        ordinary = next(
            i for i in range(self.vocabulary) if self._tokenizer.decode([i], skip_special_tokens=True).strip()
        )
        encoded = self._tokenizer(self._tokenizer.decode([ordinary]), return_special_tokens_mask=True)
        ids, is_special = tuple(encoded["input_ids"]), list(encoded["special_tokens_mask"])
        before = is_special.index(0) if 0 in is_special else len(ids)
        return ids[:before], ids[before + is_special.count(0) :]
