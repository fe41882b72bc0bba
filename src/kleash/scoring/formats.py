"""--reward-format and --judge-format: the form in which a prompt and its reply reach a scorer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kleash.data.layouts.cells import is_blank
from kleash.data.paths import value_at
from kleash.data.records import Prompt, Reply
from kleash.errors import InputError
from kleash.runs.files import to_json
from kleash.runs.folder import Conventions, Rules
from kleash.settings.shared import RewardFormat
from kleash.terminal import note
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.control import for_server, for_unknown_model
from kleash.tokenization.templates import transcript

_SHOWN = 300

_LABELS = ("label", "labels", "answer")
_REFERENCES = (
    "reference_answer",
    "reference",
    "reference_response",
    "ideal_completions_data.ideal_completion",
    "ideal_answer",
    "expected_answer",
    "gold_answer",
    "solution",
)


@dataclass(frozen=True)
class Formatting:
    flag: str
    """--reward or --judge."""
    format: RewardFormat = "auto"
    policy: ChatTokenizer | None = None
    """The tokenizer of the model that writes the replies, if the command has one."""

    @property
    def conventions(self) -> Conventions:
        return self.policy.conventions if self.policy else Conventions()

    @property
    def is_guessed(self) -> bool:
        return self.format == "auto" and self.conventions.rules > Rules.FIRST

    def require_used(self, is_used: bool) -> None:
        """`plain` is how every scorer without a choice of format is called."""
        if not is_used and self.format not in ("auto", "plain"):
            raise InputError(
                f"{self.flag}-format {self.format} would do nothing, since {self.flag} names no classifier, "
                "server or function that has such a format. Leave it out."
            )

    def announce(self, name: str, chosen: str, first_input: str, others: str) -> None:
        """Say what was chosen for a scorer whose own format kleash cannot know."""
        if len(first_input) > _SHOWN:
            first_input = f"{first_input[: _SHOWN // 2]} ... {first_input[-_SHOWN // 2 :]}"
        note(
            f"{name} gets its input in the {chosen} format. The first is: {first_input!r}\n"
            f"If it was made for another format, pass {self.flag}-format {others}."
        )


class Queries:
    """The texts for a reward server or function in OpenRLHF's format."""

    def __init__(self, name: str, formatting: Formatting) -> None:
        self._name, self._formatting, self._policy = name, formatting, formatting.policy
        self._format = "template" if formatting.is_guessed and self._policy else formatting.format
        self._must_announce = formatting.is_guessed
        if self._format == "pair" or (self._format == "template" and self._policy is None):
            needs = "a classifier's tokenizer" if self._format == "pair" else "a policy's chat template"
            raise InputError(
                f"{formatting.flag}-format {self._format} needs {needs}, and {name} has none to use. "
                "Choose transcript or plain."
            )

    def announce(self, reply: Reply) -> None:
        if self._must_announce:
            self._must_announce = False
            chosen = "template" if self._policy else "plain" if _is_string(reply.prompt) else "transcript"
            self._formatting.announce(
                self._name, chosen, self.texts(reply)[1], "template, transcript or plain"
            )

    def texts(self, reply: Reply) -> tuple[str, str]:
        """The prompt, and the prompt followed by the reply."""
        prompt, policy = reply.prompt, self._policy
        if self._format == "transcript" or (policy is None and not _is_string(prompt)):
            opened = for_unknown_model(transcript(prompt))
            return opened, opened + for_unknown_model(reply.text)
        if policy is None:
            return prompt.text, prompt.text + for_unknown_model(reply.text)
        as_policy_saw = self._format == "template"
        opened = policy.prompt_text(prompt) if as_policy_saw or not _is_string(prompt) else prompt.text
        if as_policy_saw and reply.episode and policy.is_chat(prompt):
            return for_server(opened), for_server(policy.writer.conversation(reply))
        # These models are trained to score a reply at its end token.
        end = policy.end_token(prompt) if as_policy_saw and reply.finished else ""
        return for_server(opened), for_server(opened + policy.writer.after_prompt(opened, reply.text)) + end


def _is_string(prompt: Prompt) -> bool:
    return isinstance(prompt.content, str)


def ground_truth(prompt: Prompt) -> Any:
    """The row's right answer, under the names that verl's and OpenRLHF's data use, or None."""
    columns, nested = prompt.columns, prompt.columns.get("reward_model")
    if isinstance(nested, Mapping) and "ground_truth" in nested:
        return nested["ground_truth"]
    return next((columns[key] for key in ("ground_truth", *_LABELS) if key in columns), None)


def reference_answer(prompt: Prompt) -> str | None:
    """For a chat model to grade by: a model answer, or else the ground truth."""
    given = (*(value_at(prompt.columns, name) for name in _REFERENCES), ground_truth(prompt))
    found = next((value for value in given if not is_blank(value)), None)
    return found if found is None or isinstance(found, str) else to_json(found)


def label(prompt: Prompt) -> Any:
    """What goes in OpenRLHF's `labels`."""
    named = next((prompt.columns[key] for key in _LABELS if key in prompt.columns), ground_truth(prompt))
    return "" if named is None else named
