"""Where a reply ends: at a stop token, at a stop text or at its length limit. Every sampler asks here."""

from collections.abc import Sequence

from kleash.rollouts.trajectory import FinishReason, Request
from kleash.tokenization.chat import ChatTokenizer


class StopRule:
    def __init__(self, tokenizer: ChatTokenizer, texts: Sequence[str]) -> None:
        self._tokenizer, self.texts = tokenizer, texts
        # A stop text may be a special token, which may not show in a reply's text.
        added = tokenizer.pretrained.get_added_vocab()
        self.ids = {*tokenizer.stop_ids, *(added[text] for text in texts if text in added)}
        # A token holds at least one byte, and one more token keeps a leading space from being lost.
        self._tail = max((len(text.encode()) + 1 for text in texts), default=0)

    def extend(self, request: Request, reply: list[int], tokens: Sequence[int]) -> FinishReason | None:
        """Add tokens to the reply until it ends. Those that were sampled after its end are dropped."""
        # Turning tokens into text is slow, so several new ones are first searched together.
        may_stop = self.texts and (
            len(tokens) == 1 or self._has_text(request, [*reply[-self._tail :], *tokens])
        )
        for token in tokens:
            reply.append(token)
            if token in self.ids:
                return "stop token"
            if may_stop and self._has_text(request, reply[-self._tail :]):
                return "stop text"
            if len(reply) >= request.max_new_tokens:
                return "length"
        return None

    def _has_text(self, request: Request, tokens: list[int]) -> bool:
        written = self._tokenizer.reply_text(request.tokens, tokens, request.continues_text)
        return any(text in written for text in self.texts)
