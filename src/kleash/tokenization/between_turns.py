"""The tokens that an environment adds between two of the policy's turns.

They are appended to the ids that were sampled. Rendering the whole conversation again would change those: a
text can be tokenized in several ways, and many templates rewrite earlier turns, as to drop their thinking.
"""

import json
from collections.abc import Sequence
from functools import lru_cache

from kleash.data.records import Message, Prompt
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.sequences import Tokens
from kleash.tokenization.templates import UnusableRow
from kleash.tokenization.text import naming
from kleash.tokenization.tool_calls import CALL_ID, tool_call

# The last thing in a stand-in for the policy's turn. Whatever follows it in a rendering comes after the turn.
_END = "endOfTheStandIn"


class BetweenTurns:
    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer, writer = tokenizer, tokenizer.writer
        # Where thinking is a message of its own, as in gpt-oss, its end token also ends earlier turns.
        others = (token for token in writer.control.tokens if writer.thinking.closer.startswith(token))
        self._end_tokens = {*tokenizer.stop_ids, *(tokenizer.ids(token)[0] for token in others)}
        # Many episodes get the same message, and rendering a template is slow.
        self._after_turn = lru_cache(maxsize=1024)(self._render)

    def tokens(self, prompt: Prompt, last_token: int, messages: Sequence[Message]) -> Tokens:
        """What follows a turn that ended with `last_token`: the messages, up to the next turn."""
        tokenizer = self._tokenizer
        if not tokenizer.is_chat(prompt):  # Raw text has no turns, so it simply goes on.
            with naming(prompt):
                return tokenizer.ids(tokenizer.writer.control.escape(messages[0]["content"]))
        try:
            with naming(prompt):
                ids = tokenizer.ids(self._after_turn(json.dumps([prompt.tools, messages], default=str)))
        except UnusableRow as problem:
            cure = "It came from the environment or a tool. Change that, or the model's chat template."
            raise UnusableRow(prompt, problem.reason, cure) from None
        # The template's end token is needed only if the policy stopped without one, as at a --stop text.
        is_doubled = last_token in tokenizer.stop_ids and ids[0] in self._end_tokens
        return ids[1:] if is_doubled else ids

    def _render(self, tools_and_messages: str) -> str:
        """From the end of the policy's turn, found by rendering a stand-in with and without the rest."""
        tools, messages = json.loads(tools_and_messages)
        prompt, writer = Prompt("?", tuple(tools)), self._tokenizer.writer
        messages = [{"tool_call_id": CALL_ID, **one} if one["role"] == "tool" else one for one in messages]
        problems = []
        for turn in _stand_ins([one.get("name", "") for one in messages if one["role"] == "tool"]):
            try:
                alone = writer.render(prompt, [*prompt.messages, turn], False).partition(_END)[2]
                whole = writer.render(prompt, [*prompt.messages, turn, *messages], True)
            except UnusableRow as problem:
                problems.append(problem)
                continue
            if _END in whole:
                # Before the end token there may be the syntax that closes a call, which the policy wrote.
                end = self._tokenizer.find_stop(alone)
                return whole.partition(_END)[2][len(alone.rstrip()) if end is None else end :]
        dropped = UnusableRow(prompt, "the model's chat template drops the assistant's earlier turns", "")
        raise next(iter(problems), dropped)


def _stand_ins(names: Sequence[str]) -> list[Message]:
    """For a turn that called these tools, best first. Some templates take only one call, and some none."""
    calls = [{**tool_call(name.replace(_END, ""), {}), "id": CALL_ID} for name in names]
    if calls:
        calls[-1]["function"]["arguments"] = {"last": _END}
    calling = [
        {"role": "assistant", "content": "", "tool_calls": some} for some in (calls, calls[-1:]) if some
    ]
    return [*calling, {"role": "assistant", "content": _END}]
