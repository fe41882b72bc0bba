"""The other side of an episode: it runs the policy's tool calls, may play the user, and applies the limits.

Each method takes all the episodes of this process, so that their calls of the user's code run concurrently.
"""

import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from kleash.data.layouts.chats import is_empty
from kleash.data.records import Message, Prompt
from kleash.errors import InputError, KleashError, brief
from kleash.rollouts.episode import Episode
from kleash.rollouts.tasks import NAME_THE_PROMPT, Tasks
from kleash.rollouts.tools import UnknownTool, load_toolkits
from kleash.rollouts.workers import Call, TimedOut, Workers
from kleash.runs.folder import digest
from kleash.scoring.environment import EnvironmentScorer
from kleash.settings.base import refuse_unused
from kleash.settings.shared import Acting
from kleash.terminal import excerpt, warn
from kleash.tokenization.between_turns import BetweenTurns
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.templates import UnusableRow
from kleash.tokenization.tool_calls import ToolCall, ToolCallParser
from kleash.world import world

_USUAL_EPISODE_TOKENS, _USUAL_TOOL_TOKENS = 32_768, 2048
# No tokenizer averages this many, so a longer result is refused without the cost of tokenizing it.
_CHARACTERS_PER_TOKEN = 64
_ERROR_CHARACTERS = 1000


def open_environment(settings: Acting, tokenizer: ChatTokenizer) -> "Environment | None":
    return Environment(settings, tokenizer) if settings.has_episodes else None


class Environment:
    def __init__(self, settings: Acting, tokenizer: ChatTokenizer) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        self.tasks = Tasks(load_toolkits(settings), tokenizer)
        toolkits = self.tasks.toolkits.values()
        if not any(toolkit.schemas for toolkit in toolkits):
            refuse_unused(settings, ["tool_timeout", "max_tool_tokens"], "--environment has no tools")
            if not any(toolkit.has("respond") for toolkit in toolkits):
                refuse_unused(settings, ["max_turns"], "--environment has neither tools nor respond")
        self.max_tokens = settings.max_episode_tokens or _USUAL_EPISODE_TOKENS
        """Of an episode, with its prompt."""
        self.fit_in(tokenizer.context, "The model's context")
        self._parsers = {one: ToolCallParser(tokenizer, one.schemas) for one in toolkits if one.schemas}
        self._between_turns = BetweenTurns(tokenizer)
        self._workers = Workers(settings.tool_threads)
        weakref.finalize(self, self._workers.close)
        self._reported: set[str] = set()
        self._has_worked = False

    @property
    def scorers(self) -> list[EnvironmentScorer]:
        """The parts of the reward that `get_reward` gives: one for each class that has it."""
        kinds = dict.fromkeys(one.kind for one in self.tasks.toolkits.values() if one.has("get_reward"))
        return [EnvironmentScorer(kind, lambda prompt: self.tasks.toolkit(prompt).kind) for kind in kinds]

    @property
    def fingerprint(self) -> str:
        return digest([name, toolkit.fingerprint] for name, toolkit in self.tasks.toolkits.items())

    @property
    def _max_tool_tokens(self) -> int:
        return self._settings.max_tool_tokens or min(_USUAL_TOOL_TOKENS, self.max_tokens // 2)

    def fit_in(self, context: int, whose: str) -> None:
        """The default limit on an episode shrinks to fit. One that was given must fit."""
        if (self._settings.max_episode_tokens or 0) > context:
            raise InputError(f"{whose} is {context} tokens. Lower --max-episode-tokens to that.")
        self.max_tokens = min(self.max_tokens, context)

    def _having(self, method: str, episodes: Sequence[Episode]) -> list[Episode]:
        return [episode for episode in episodes if self.tasks.toolkit(episode.prompt.prompt).has(method)]

    def start(self, episodes: Sequence[Episode]) -> None:
        """Give each episode its own instance, and reset that. A text from `reset` is added to the prompt."""
        for episode in episodes:
            episode.transcript.rank = world().rank
        if self._settings.environment is None:
            return
        for episode, instance in self._call_each("__init__", episodes, self._new_instance):
            episode.instance = instance
        for episode, result in self._call_each("reset", self._having("reset", episodes), self._reset):
            if (observation := "" if result is None else _as_text(result)) is None:
                raise self._fault(episode, f"reset returned {result!r:.80}", "Return a string or None")
            self._check_prompt(episode.prompt.prompt, observation)
            if not observation:
                continue
            prompt = episode.prompt.prompt.followed_by(observation)
            episode.transcript.observation, episode.unread = observation, self._tokenizer.prompt(prompt)
            if len(episode.unread) >= self.max_tokens:
                reason = f"with the text from reset, the prompt leaves no room in {self.max_tokens} tokens"
                raise UnusableRow(prompt, reason, "Shorten that text, or raise --max-episode-tokens.")

    def _new_instance(self, episode: Episode) -> Any:
        factory = self.tasks.toolkit(episode.prompt.prompt).factory
        return factory and factory()

    def _reset(self, episode: Episode) -> Any:
        prompt = episode.prompt.prompt
        row = self.tasks.for_reset(prompt, {**prompt.columns, "prompt": prompt.plain})
        return episode.instance.reset(**deepcopy(row))

    def _check_prompt(self, asked: Prompt, observation: str) -> None:
        """Whether the right column is the prompt. TRL takes only "prompt", and kleash also "question"."""
        text = asked.messages[-1]["content"]
        own = (name for name, value in asked.columns.items() if isinstance(value, str) and value == text)
        if is_empty(asked.content) and not observation.strip():
            problem = f"{asked.place or 'A row'} has no prompt, and reset gave none. {NAME_THE_PROMPT}."
            self._warn_once("reset", problem)
        elif text and text in observation and (column := next(own, None)):
            self._warn_once(
                "reset",
                f'The column "{column}" is the prompt, and the text from reset repeats it. If reset gives '
                "the whole prompt, pass --columns prompt= with no name.",
            )

    def _warn_once(self, about: str, message: str) -> None:
        if about not in self._reported:
            self._reported.add(about)
            warn(message, from_any_process=True)

    def answer(self, episodes: Sequence[Episode]) -> None:
        """Answer each episode's latest turn. One that gets no answer is over."""
        calling: dict[Episode, list[ToolCall]] = {}
        speaking: list[Episode] = []
        for episode in episodes:
            transcript = episode.transcript
            transcript.messages.append(message := self._message(episode))
            if transcript.limit is not None:
                continue
            if "tool_calls" not in message:
                speaking.append(episode)
            elif len(transcript.turns) < self._settings.max_turns:
                calling[episode] = message["tool_calls"]
            else:
                transcript.limit = "turns"
        for episode, messages in (*self._run_tools(calling), *self._play_the_user(speaking)):
            if len(episode.transcript.turns) < self._settings.max_turns:
                prompt, last_token = episode.prompt.prompt, episode.history[-1]
                episode.go_on(messages, self._between_turns.tokens(prompt, last_token, messages))
            else:
                episode.transcript.limit = "turns"

    def finish(self, episodes: Sequence[Episode]) -> None:
        rewarded = self._having("get_reward", episodes)
        for episode, value in self._call_each("get_reward", rewarded, lambda e: e.instance.get_reward()):
            episode.transcript.reward = value.tolist() if hasattr(value, "tolist") else value
        self._has_worked = True

    def _message(self, episode: Episode) -> Message:
        """The policy's latest turn. Its thinking holds no calls, and neither does a turn that was cut off."""
        tokenizer, text = self._tokenizer, episode.transcript.texts[-1]
        message: Message = {"role": "assistant", "content": text.removeprefix(tokenizer.writer.before_answer)}
        parts = tokenizer.writer.thinking.split(text)
        if parts.closer and tokenizer.writer.thinking.in_template:
            message |= {"reasoning_content": parts.reasoning.strip(), "content": parts.answer.lstrip()}
        parser = self._parsers.get(self.tasks.toolkit(episode.prompt.prompt))
        if parser is None or episode.transcript.limit is not None:
            return message
        written = episode.transcript.turns[-1][1].tokens
        read = episode.history[: -len(written)]
        # Decoded again, since a --stop text, which `text` leaves out, may be what closes a call.
        uncut = tokenizer.thinking_opener(read) + tokenizer.reply_text(read, written, False)
        thought, _, answer = uncut.partition(parts.closer) if parts.closer else ("", "", uncut)
        words, calls = parser.parse("" if parts.opener and not parts.closer else answer, read, written)
        if calls:
            kept = "" if "reasoning_content" in message or not parts.closer else thought + parts.closer
            message |= {"content": (kept + words).strip(), "tool_calls": calls}
        return message

    def _run_tools(self, calling: Mapping[Episode, list[ToolCall]]) -> list[tuple[Episode, list[Message]]]:
        def as_call(episode: Episode, name: str, arguments: Mapping[str, Any]) -> tuple[str, Call]:
            toolkit = self.tasks.toolkit(episode.prompt.prompt)
            function = partial(toolkit.call, episode.instance, name, deepcopy(arguments))
            return name, Call(episode.lane, function, self._settings.tool_timeout)

        calls = {one: [as_call(one, **call["function"]) for call in own] for one, own in calling.items()}
        self._workers.run([call for own in calls.values() for _, call in own])
        return [(one, [self._tool_message(one, *named) for named in own]) for one, own in calls.items()]

    def _tool_message(self, episode: Episode, name: str, call: Call) -> Message:
        """A failure is the policy's to deal with, so it reads an error, in the words that TRL uses."""
        try:
            content, problem = self._outcome(call)
        except Exception as error:  # From the result's own `__str__`, or from the tokenizer.
            content, problem = "", f"The result cannot be shown: {brief(error)}"
        episode.transcript.tool_calls += 1
        if problem is not None:
            episode.transcript.tool_errors += 1
            content = str({"error": problem})
            self._report(name, problem, call.error)
        return {"role": "tool", "name": name, "content": content}

    def _outcome(self, call: Call) -> tuple[str, str | None]:
        """The result as text, and what is wrong with it."""
        limit = self._max_tool_tokens
        if isinstance(call.error, TimedOut):
            return "", f"The tool did not finish within {self._settings.tool_timeout:g} seconds."
        if call.error is not None:
            words = str(call.error) if isinstance(call.error, Exception) else ""
            return "", (words or brief(call.error))[: min(_ERROR_CHARACTERS, limit)]
        if _has_image(call.result):
            return "", "The result holds an image, and only text can be shown."
        content = text if (text := _as_text(call.result)) is not None else _encodable(str(call.result))
        if len(content) > _CHARACTERS_PER_TOKEN * limit or len(self._tokenizer.ids(content)) > limit:
            return "", f"The result is longer than the limit of {limit} tokens."
        return content, None

    def _report(self, name: str, problem: str, error: BaseException | None) -> None:
        """Each tool's first failure is shown, since it may be a bug and not the policy's mistake."""
        if isinstance(error, UnknownTool):
            return
        needs_main_thread = self._settings.tool_threads and "thread" in problem
        self._warn_once(
            f"tool {name}",
            f'The tool {name} failed, and the model was told "{excerpt(problem)}". Later failures are only '
            f"counted.{' If it must run on the main thread, pass --tool-threads 0.' * needs_main_thread}",
        )

    def _play_the_user(self, episodes: Sequence[Episode]) -> list[tuple[Episode, list[Message]]]:
        answers = []
        for episode, answer in self._call_each("respond", self._having("respond", episodes), _respond):
            if answer is None:
                continue
            given = dict(answer) if isinstance(answer, Mapping) else {"content": answer}
            message = {"role": "user", **given, "content": _as_text(given.get("content"))}
            if message["content"] is None or message["role"] not in ("user", "system", "developer", "tool"):
                cure = 'Return a string, None, or a message such as {"role": "user", "content": "..."}'
                raise self._fault(episode, f"respond returned {answer!r:.80}", cure)
            answers.append((episode, [message]))
        return answers

    def _call_each(
        self, method: str, episodes: Sequence[Episode], function: Callable[[Episode], Any]
    ) -> list[tuple[Episode, Any]]:
        """For the environment's own methods. Like a reward function's, their failure ends the command."""
        calls = [Call(episode.lane, partial(function, episode)) for episode in episodes]
        self._workers.run(calls)
        for episode, call in zip(episodes, calls, strict=True):
            if call.error is not None:
                frame = traceback.extract_tb(call.error.__traceback__)[-1]
                place = f" ({frame.filename}, line {frame.lineno})" * (frame.filename != __file__)
                cure = "Fix it, or pass --tool-threads 0" if "thread" in str(call.error) else "Fix it"
                raise self._fault(
                    episode, f"{method} raised {brief(call.error)}{place}", cure
                ) from call.error
        return [(episode, call.result) for episode, call in zip(episodes, calls, strict=True)]

    def _fault(self, episode: Episode, what: str, cure: str) -> KleashError:
        prompt = episode.prompt.prompt
        text = "" if is_empty(prompt.content) else f' of "{excerpt(prompt.text)}"'
        place = f" ({prompt.place})" if prompt.place else ""
        return (KleashError if self._has_worked else InputError)(
            f"{self.tasks.toolkit(prompt).class_name}.{what} in an episode{text}{place}. {cure}, "
            "and run the same command again."
        )


def _respond(episode: Episode) -> Any:
    prompt = episode.prompt.prompt.followed_by(episode.transcript.observation)
    return episode.instance.respond(deepcopy([*prompt.messages, *episode.transcript.messages]))


def _as_text(content: Any) -> str | None:
    """A string, or a list of `{"type": "text", "text": ...}` blocks. None for anything else."""
    if isinstance(content, list) and content and all(_is_block(one, "text") for one in content):
        content = "".join(str(one["text"]) for one in content)
    return _encodable(content) if isinstance(content, str) else None


def _has_image(content: Any) -> bool:
    return isinstance(content, list) and any(_is_block(one, "image") for one in content)


def _is_block(value: Any, kind: str) -> bool:
    """A record that merely has a "type" and a "text" among its fields is data, of which none may be lost."""
    return isinstance(value, Mapping) and value.keys() == {"type", kind} and value["type"] == kind


def _encodable(text: str) -> str:
    """Half of a surrogate pair, as from a program's output that was cut, is no valid text."""
    return text.encode("utf-8", "replace").decode()
