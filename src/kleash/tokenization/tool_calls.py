"""Find the tool calls in what a model wrote. A call that is malformed is plain text."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kleash.data.records import Message, Prompt
from kleash.errors import InputError
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.sequences import Tokens, shared_length
from kleash.tokenization.templates import UnusableRow

ToolCall = dict[str, Any]
"""{"type": "function", "function": {"name": ..., "arguments": {...}}}, as chat templates take it."""

Schemas = Sequence[Mapping[str, Any]]

CALL_ID = "call00001"
"""For templates that want one. Mistral's insists on nine letters or digits."""

_NAME, _ARGUMENTS = "someName", {"someKeyA": "someValueA", "someKeyB": "someValueB"}

# From a text, a position in it and the tools, to the calls that stand there and where they end.
_Body = Callable[[str, int, Schemas], tuple[list[ToolCall], int]]

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def tool_call(name: Any, arguments: Any) -> ToolCall:
    arguments = _json(arguments)[0] if isinstance(arguments, str) else {} if arguments is None else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("A call needs a name, and arguments by name.")
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _json(text: str, at: int = 0) -> tuple[Any, int]:
    """The JSON value at a position, and its end. Models often leave line breaks in strings unescaped."""
    return json.JSONDecoder(strict=False).raw_decode(text, len(text) - len(text[at:].lstrip()))


def _as_call(value: Any) -> ToolCall:
    function = value.get("function", value)
    return tool_call(function["name"], function.get("arguments", function.get("parameters")))


def _json_calls(text: str, at: int, _: Schemas) -> tuple[list[ToolCall], int]:
    """One JSON object with the name and the arguments, or a list of them."""
    value, end = _json(text, at)
    return [_as_call(one) for one in (value if isinstance(value, list) and value else [value])], end


def _loosely(literal: str) -> str:
    """A pattern for this text with any spacing."""
    return r"\s*".join(map(re.escape, literal.split()))


@dataclass(frozen=True)
class _Syntax:
    opener: str
    body: _Body
    closer: str

    def split(self, text: str, tools: Schemas) -> tuple[str, list[ToolCall]]:
        """The text without its calls, and the calls. With no opener, a call must begin the text."""
        words, calls, done = "", [], 0
        closer = re.compile(rf"\s*{_loosely(self.closer)}")
        for opener in re.finditer(_loosely(self.opener) or r"\A", text):
            if opener.start() < done:
                continue
            try:
                found, end = self.body(text, opener.end(), tools)
            except _MALFORMED:
                continue
            if closed := closer.match(text, end):
                words, done = words + text[done : opener.start()], closed.end()
                calls += found
        return words + text[done:], calls


_COMMON = _Syntax("<tool_call>", _json_calls, "</tool_call>")


class ToolCallParser:
    """It uses the tokenizer's `response_template` if there is one.

    Otherwise it learns the syntax from how the chat template writes a call. JSON between `<tool_call>` tags
    is always understood.
    """

    def __init__(self, tokenizer: ChatTokenizer, tools: Schemas) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._has_parser = getattr(tokenizer.pretrained, "response_template", None) is not None
        self._syntaxes = [] if self._has_parser else [*_learned_syntax(tokenizer, tools), _COMMON]

    def parse(self, answer: str, read: Tokens, written: Tokens) -> tuple[str, list[ToolCall]]:
        """The words and the calls of a turn. `answer` is its text without thinking, and `written` its ids."""
        if self._has_parser:
            try:
                parsed = self._tokenizer.pretrained.parse_response(
                    list(written), prefix=list(read), tools=list(self._tools)
                )
                words = parsed.get("content") or ""
                return words[: self._tokenizer.find_stop(words)], [
                    _as_call(one) for one in parsed["tool_calls"]
                ]
            except _MALFORMED:
                return answer, []
        for syntax in self._syntaxes:
            words, calls = syntax.split(answer, self._tools)
            if calls:
                return words, calls
        return answer, []


def _learned_syntax(tokenizer: ChatTokenizer, tools: Schemas) -> list[_Syntax]:
    """Nothing if the template never writes a call. An error if it writes one that cannot be read back."""
    text = _as_written(tool_call(_NAME, _ARGUMENTS), tokenizer, tools)
    if _NAME not in text:
        return []
    # The test is on another call, with another name, number of arguments and type of value.
    trial = tool_call("trial", {"count": 7})
    schema = {"function": {"name": "trial", "parameters": {"properties": {"count": {"type": "integer"}}}}}
    for syntax in _candidates(text):
        if syntax.split(_as_written(trial, tokenizer, tools), [schema])[1] == [trial]:
            return [syntax]
    raise InputError(
        f"The model's chat template writes a tool call as {_as_written(trial, tokenizer, tools)!r}, which "
        "kleash cannot read back. Give the tokenizer a response_template, as "
        "trl.chat_template_utils.add_response_schema does, and save it with the model."
    )


def _as_written(call: ToolCall, tokenizer: ChatTokenizer, tools: Schemas) -> str:
    """A turn that makes this call, without any thinking before it or end token after it."""
    prompt, writer = Prompt("?", tuple(tools)), tokenizer.writer
    turn: Message = {"role": "assistant", "content": "", "tool_calls": [{**call, "id": CALL_ID}]}
    try:
        opened = writer.render(prompt, prompt.messages, True)
        whole = writer.render(prompt, [*prompt.messages, turn], False)
    except UnusableRow:
        return ""
    # Where the two part in the middle of a tag, as at <think> and <tool_call>, the whole tag is the turn's.
    shared = re.sub(r"<[^<>\s]*\Z", "", whole[: shared_length(opened, whole)])
    text = whole[len(shared) :].rpartition(writer.thinking.closer.strip())[2]
    return text[: tokenizer.find_stop(text)]


def _candidates(text: str) -> Iterator[_Syntax]:
    """Ways to read `text`, which is the call of `_NAME` with `_ARGUMENTS`."""
    before, _, after = text.partition(_NAME)
    for bracket in re.finditer(r"[\[{]", before):
        try:
            yield _Syntax(text[: bracket.start()], _json_calls, text[_json(text, bracket.start())[1] :])
        except ValueError:
            continue
    name = r"\s*([\w.-]+)\s*"
    if found := re.fullmatch(r"(.*?)(\{.*\})(.*)", after, re.DOTALL):
        head = re.compile(name + _loosely(found[1]))

        def name_then_json(text: str, at: int, _: Schemas) -> tuple[list[ToolCall], int]:
            named = _matched(head, text, at)
            arguments, end = _json(text, named.end())
            return [tool_call(named[1], arguments)], end

        yield _Syntax(before, name_then_json, found[3])
    marks = [mark for pair in _ARGUMENTS.items() for mark in pair]
    if found := re.fullmatch("(.*)".join(["", *marks, ""]), after, re.DOTALL):
        yield _tagged_syntax(before, name, *found.group(1, 2, 3, 5))


def _tagged_syntax(opener: str, name: str, first: str, middle: str, between: str, last: str) -> _Syntax:
    """For `opener NAME first KEY middle VALUE between KEY middle VALUE last`, with each value in tags."""
    # `between` closes one argument, as `last` does, and opens the next, as `first` does.
    cut = next(
        (
            at
            for at in range(len(between), -1, -1)
            if last.startswith(between[:at]) and first.endswith(between[at:]) and between[at:][:1] in "<,"
        ),
        0,
    )
    ending, start = between[:cut], between[cut:]
    head = re.compile(name + _loosely(first.removesuffix(start)))
    # Only the template's own line breaks around a value are dropped, since indentation matters in code.
    lead, trail = r"\n?" * middle.endswith("\n"), r"\n?" * ending.startswith("\n")
    argument = re.compile(
        rf"\s*{_loosely(start)}{name}{_loosely(middle)}{lead}(.*?){trail}{_loosely(ending)}", re.DOTALL
    )

    def body(text: str, at: int, tools: Schemas) -> tuple[list[ToolCall], int]:
        named, arguments = _matched(head, text, at), {}
        at = named.end()
        while found := argument.match(text, at):
            arguments[found[1]], at = _typed(found[2], named[1], found[1], tools), found.end()
        return [tool_call(named[1], arguments)], at

    return _Syntax(opener, body, last.removeprefix(ending))


def _matched(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if found := pattern.match(text, at):
        return found
    raise ValueError("No tool is named.")


def _typed(text: str, tool: str, key: str, tools: Schemas) -> Any:
    """Between tags, only the tool's schema tells 7 from "7"."""
    function: Any = next((one["function"] for one in tools if one["function"]["name"] == tool), {})
    kind = function.get("parameters", {}).get("properties", {}).get(key, {}).get("type", "string")
    if kind == "string":
        return text
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text
