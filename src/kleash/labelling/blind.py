"""A pair as a labeller sees it: left and right in random order, with no hint of which model wrote them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from kleash.data.labels import Answer, Pair
from kleash.data.records import Chat, Reply, text_with_reasoning
from kleash.labelling.store import pair_id
from kleash.runs.files import to_json
from kleash.terminal import printable

Choice: TypeAlias = Literal["left", "right", "tie", "both-bad", "skip"]
Turns: TypeAlias = list[dict[str, str]]


@dataclass(frozen=True)
class BlindPair:
    """The order follows from the pair and the viewer, so it holds across restarts with nothing stored."""

    pair: Pair
    viewer: str | None = None
    """None for a sheet, which anyone may fill in."""

    @cached_property
    def token(self) -> str:
        """An opaque id for the pair, whose own id may reveal where it came from."""
        return pair_id("token", self.pair.id, self.viewer)

    @property
    def _a_is_left(self) -> bool:
        return int(pair_id("order", self.pair.id, self.viewer)[-1], 16) % 2 == 0

    def answer(self, choice: Choice) -> Answer:
        if choice == "left" or choice == "right":
            return "a" if (choice == "left") == self._a_is_left else "b"
        return choice

    def shown(self) -> dict[str, Turns]:
        """The prompt, the left and the right, each as turns with a role and a text."""
        prompt, a, b = self.pair.prompt, self.pair.reply_a, self.pair.reply_b
        left, right = (a, b) if self._a_is_left else (b, a)
        tools = [{"role": "tools", "content": "\n".join(map(to_json, prompt.tools))}] if prompt.tools else []
        return {
            "prompt": _turns((*tools, *prompt.messages)),
            "left": _turns(Reply(prompt, left).turns),
            "right": _turns(Reply(prompt, right).turns),
        }

    def texts(self) -> dict[str, str]:
        """The same, with one text for each."""
        return {
            part: turns[0]["text"]
            if len(turns) == 1
            else "\n\n".join(f"{turn['role']}: {turn['text']}" for turn in turns)
            for part, turns in self.shown().items()
        }


def _turns(chat: Chat) -> Turns:
    shown = []
    for turn in chat:
        calls = [f"Calls {to_json(call['function'])}" for call in turn.get("tool_calls", ())]
        text = "\n".join(filter(None, [text_with_reasoning(turn), *calls]))
        shown.append({"role": turn["role"], "text": printable(text.replace("\r\n", "\n"))})
    return shown
