"""The other side of an episode: it runs the policy's tool calls, may play the user, and applies the limits.

Each method takes all the episodes of this process, so that their calls of the user's code run concurrently.
"""

import inspect
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from kleash.data.records import Message, Prompt
from kleash.errors import InputError, KleashError, brief
from kleash.rollouts.episode import Episode
from kleash.rollouts.tools import Toolkit, UnknownTool
from kleash.rollouts.workers import Call, TimedOut, Workers
from kleash.runs.folder import digest
from kleash.scoring.environment import EnvironmentScorer
from kleash.scoring.versions import function_fingerprint
from kleash.settings.base import refuse_unused
from kleash.settings.shared import Acting
from kleash.terminal import excerpt, warn
from kleash.tokenization.between_turns import BetweenTurns
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.templates import UnusableRow
from kleash.tokenization.text import Untokenizable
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
        self._toolkit = toolkit = Toolkit.load(settings)
        self._name = toolkit.kind.__name__ if toolkit.kind else ""
        if not toolkit.schemas:
            refuse_unused(settings, ["tool_timeout", "max_tool_tokens"], f"{self._name} has no tools")
            if not toolkit.has("respond"):
                refuse_unused(settings, ["max_turns"], f"{self._name} has neither tools nor respond")
        self.max_tokens = settings.max_episode_tokens or _USUAL_EPISODE_TOKENS
        """Of an episode, with its prompt."""
        self.fit_in(tokenizer.context, "The model's context")
        self._parser = ToolCallParser(tokenizer, toolkit.schemas) if toolkit.schemas else None
        self._between_turns = BetweenTurns(tokenizer)
        self._workers = Workers(settings.tool_threads)
        weakref.finalize(self, self._workers.close)
        self._reported: set[str] = set()
        self._has_worked = False

    @property
    def scorer(self) -> EnvironmentScorer | None:
        """The part of the reward that `get_reward` gives."""
        kind = self._toolkit.kind
        return EnvironmentScorer(kind) if kind and self._toolkit.has("get_reward") else None

    @property
    def fingerprint(self) -> str:
        parts = [*self._toolkit.functions.values(), self._toolkit.kind]
        return digest(function_fingerprint(part) for part in parts if part)

    @property
    def _max_tool_tokens(self) -> int:
        return self._settings.max_tool_tokens or min(_USUAL_TOOL_TOKENS, self.max_tokens // 2)

    def fit_in(self, context: int, whose: str) -> None:
        """The default limit on an episode shrinks to fit. One that was given must fit."""
        if (self._settings.max_episode_tokens or 0) > context:
            raise InputError(f"{whose} is {context} tokens. Lower --max-episode-tokens to that.")
        self.max_tokens = min(self.max_tokens, context)

    def equip(self, prompt: Prompt) -> Prompt:
        """The prompt with the definitions of the tools, in place of any that its row has."""
        if not self._toolkit.schemas:
            return prompt
        if not self._tokenizer.is_chat(prompt):
            raise InputError(
                f"Tools need chats, but {prompt.place or 'a prompt'} is raw text to continue. Use a model "
                "with a chat template, or pass --prompt-format chat."
            )
        return replace(prompt, tools=self._toolkit.schemas)

    def as_tasks(self, *groups: Sequence[Prompt]) -> list[list[Prompt]]:
        """Equip the prompts, and tell apart rows that share one: `reset` may make them different tasks."""
        rows: defaultdict[str, set[str]] = defaultdict(set)
        for prompt in (one for group in groups for one in group) if self._toolkit.has("reset") else ():
            rows[prompt.key].add(digest([prompt.columns]))

        def as_task(prompt: Prompt) -> Prompt:
            is_shared = len(rows[prompt.key]) > 1
            return self.equip(replace(prompt, task=digest([prompt.columns])) if is_shared else prompt)

        return [list(map(as_task, group)) for group in groups]

    def start(self, episodes: Sequence[Episode]) -> None:
        """Give each episode its own instance, and reset that. A text from `reset` is added to the prompt."""
        for episode in episodes:
            episode.transcript.rank = world().rank
        if factory := self._toolkit.factory:
            for episode, instance in self._call_each("__init__", episodes, lambda _: factory()):
                episode.instance = instance
        if not self._toolkit.has("reset"):
            return
        for episode, result in self._call_each("reset", episodes, _reset):
            if result is None:
                continue
            if (observation := _as_text(result)) is None:
                raise self._fault(episode, f"reset returned {result!r:.80}", "Return a string or None")
            prompt = episode.prompt.prompt.followed_by(observation)
            episode.transcript.observation, episode.unread = observation, self._tokenizer.prompt(prompt)
            if len(episode.unread) >= self.max_tokens:
                reason = f"with the text from reset, the prompt leaves no room in {self.max_tokens} tokens"
                raise UnusableRow(prompt, reason, "Shorten that text, or raise --max-episode-tokens.")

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
                speaking += [episode] * self._toolkit.has("respond")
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
        if self._toolkit.has("get_reward"):
            for episode, value in self._call_each("get_reward", episodes, lambda e: e.instance.get_reward()):
                episode.transcript.reward = value.tolist() if hasattr(value, "tolist") else value
        self._has_worked = True

    def _message(self, episode: Episode) -> Message:
        """The policy's latest turn. Its thinking holds no calls, and neither does a turn that was cut off."""
        tokenizer, text = self._tokenizer, episode.transcript.texts[-1]
        message: Message = {"role": "assistant", "content": text.removeprefix(tokenizer.writer.before_answer)}
        parts = tokenizer.writer.thinking.split(text)
        if parts.closer and tokenizer.writer.thinking.in_template:
            message |= {"reasoning_content": parts.reasoning.strip(), "content": parts.answer.lstrip()}
        if self._parser is None or episode.transcript.limit is not None:
            return message
        written = episode.transcript.turns[-1][1].tokens
        read = episode.history[: -len(written)]
        # Decoded again, since a --stop text, which `text` leaves out, may be what closes a call.
        uncut = tokenizer.thinking_opener(read) + tokenizer.reply_text(read, written, False)
        thought, _, answer = uncut.partition(parts.closer) if parts.closer else ("", "", uncut)
        words, calls = self._parser.parse("" if parts.opener and not parts.closer else answer, read, written)
        if calls:
            kept = "" if "reasoning_content" in message or not parts.closer else thought + parts.closer
            message |= {"content": (kept + words).strip(), "tool_calls": calls}
        return message

    def _run_tools(self, calling: Mapping[Episode, list[ToolCall]]) -> list[tuple[Episode, list[Message]]]:
        def as_call(episode: Episode, name: str, arguments: Mapping[str, Any]) -> tuple[str, Call]:
            function = partial(self._toolkit.call, episode.instance, name, deepcopy(arguments))
            return name, Call(episode.lane, function, self._settings.tool_timeout)

        calls = {one: [as_call(one, **call["function"]) for call in own] for one, own in calling.items()}
        self._workers.run([call for own in calls.values() for _, call in own])
        return [(one, [self._tool_message(one, *named) for named in own]) for one, own in calls.items()]

    def _tool_message(self, episode: Episode, name: str, call: Call) -> Message:
        """A failure is the policy's to deal with, so it reads an error, in the words that TRL uses."""
        content, problem = "", None
        if isinstance(call.error, TimedOut):
            problem = f"The tool did not finish within {self._settings.tool_timeout:g} seconds."
        elif call.error is not None:
            words = str(call.error) if isinstance(call.error, Exception) else ""
            problem = (words or brief(call.error))[: min(_ERROR_CHARACTERS, self._max_tool_tokens)]
        else:
            try:
                content = text if (text := _as_text(call.result)) is not None else str(call.result)
                problem = self._length_problem(content)
            except (Untokenizable, ValueError) as error:  # `str` refuses a very long integer.
                problem = f"The result cannot be shown: {error}"
        episode.transcript.tool_calls += 1
        if problem is not None:
            episode.transcript.tool_errors += 1
            content = str({"error": problem})
            self._report(name, problem, call.error)
        return {"role": "tool", "name": name, "content": content.encode("utf-8", "replace").decode()}

    def _length_problem(self, content: str) -> str | None:
        limit = self._max_tool_tokens
        if len(content) <= _CHARACTERS_PER_TOKEN * limit and len(self._tokenizer.ids(content)) <= limit:
            return None
        return f"The result is longer than the limit of {limit} tokens."

    def _report(self, name: str, problem: str, error: BaseException | None) -> None:
        """Each tool's first failure is shown, since it may be a bug and not the policy's mistake."""
        if name in self._reported or isinstance(error, UnknownTool):
            return
        self._reported.add(name)
        needs_main_thread = self._settings.tool_threads and "thread" in problem
        warn(
            f'The tool {name} failed, and the model was told "{excerpt(problem)}". Later failures are only '
            f"counted.{' If it must run on the main thread, pass --tool-threads 0.' * needs_main_thread}",
            from_any_process=True,
        )

    def _play_the_user(self, episodes: Sequence[Episode]) -> list[tuple[Episode, list[Message]]]:
        answers = []
        for episode, answer in self._call_each("respond", episodes, _respond):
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
        place = f" ({prompt.place})" if prompt.place else ""
        return (KleashError if self._has_worked else InputError)(
            f'{self._name}.{what} in an episode of "{excerpt(prompt.text)}"{place}. {cure}, and run the same '
            "command again."
        )


def _reset(episode: Episode) -> Any:
    """`reset(**row)`. One that takes no `**kwargs` gets only the columns that it names."""
    prompt, parameters = episode.prompt.prompt, inspect.signature(episode.instance.reset).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    row = {**{str(name): value for name, value in prompt.columns.items()}, "prompt": prompt.plain}
    return episode.instance.reset(**deepcopy({k: v for k, v in row.items() if takes_any or k in parameters}))


def _respond(episode: Episode) -> Any:
    prompt = episode.prompt.prompt.followed_by(episode.transcript.observation)
    return episode.instance.respond(deepcopy([*prompt.messages, *episode.transcript.messages]))


def _as_text(content: Any) -> str | None:
    """A string, or a list of `{"type": "text", "text": ...}` blocks. None for anything else."""
    if isinstance(content, list) and content:
        texts = [one.get("text") if isinstance(one, Mapping) and "type" in one else None for one in content]
        return "".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None
    return content if isinstance(content, str) else None
