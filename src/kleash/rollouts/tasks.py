"""Rows as tasks: which toolkit a row gets, what its `reset` is given, and which rows are one task."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from kleash.data.columns import listed
from kleash.data.layouts.chats import is_empty
from kleash.data.reader import counted
from kleash.data.records import Prompt
from kleash.errors import InputError
from kleash.rollouts.tools import Toolkit
from kleash.runs.folder import digest
from kleash.terminal import warn
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.templates import UnusableRow

_NAME_COLUMN = "environment"
NAME_THE_PROMPT = "If a column holds the prompt, name it with --columns prompt=NAME"


@dataclass(frozen=True)
class Tasks:
    toolkits: Mapping[str | None, Toolkit]
    """By the name in a row's "environment" column. Without a dictionary of classes, the one name is None."""
    tokenizer: ChatTokenizer

    def toolkit(self, prompt: Prompt) -> Toolkit:
        if None in self.toolkits:
            return self.toolkits[None]
        if (name := prompt.columns.get(_NAME_COLUMN)) is None or str(name) not in self.toolkits:
            reason = f'its "{_NAME_COLUMN}" is {"missing" if name is None else repr(name)}'
            raise UnusableRow(prompt, reason, f"Give each row one of: {listed(self.toolkits)}.")
        return self.toolkits[str(name)]

    def equip(self, prompt: Prompt) -> Prompt:
        """The prompt with the definitions of the tools, in place of any that its row has."""
        toolkit = self.toolkit(prompt)
        if is_empty(prompt.content) and not toolkit.has("reset"):
            reason = f"it has no prompt, and {toolkit.class_name} has no reset to give one"
            raise UnusableRow(prompt, reason, f"{NAME_THE_PROMPT}.")
        if not toolkit.schemas:
            return prompt
        if not self.tokenizer.is_chat(prompt):
            raise InputError(
                f"Tools need chats, but {prompt.place or 'a prompt'} is raw text to continue. Use a model "
                "with a chat template, or pass --prompt-format chat."
            )
        return replace(prompt, tools=toolkit.schemas)

    def from_rows(self, *groups: Sequence[Prompt], skip_bad_rows: bool = False) -> list[list[Prompt]]:
        """Equip the prompts, and tell apart rows that share one but may be different tasks."""
        equipped = [self._equip_all(group, skip_bad_rows) for group in groups]
        tasks: defaultdict[str, set[str]] = defaultdict(set)
        for prompt in chain(*equipped):
            tasks[prompt.text].add(self._task(prompt))
        return [
            [replace(one, task=self._task(one)) if len(tasks[one.text]) > 1 else one for one in group]
            for group in equipped
        ]

    def _equip_all(self, prompts: Sequence[Prompt], skip_bad_rows: bool) -> list[Prompt]:
        equipped: list[Prompt] = []
        problems: list[UnusableRow] = []
        for prompt in prompts:
            try:
                equipped.append(self.equip(prompt))
            except UnusableRow as problem:
                problems.append(problem)
        if problems and not (skip_bad_rows and equipped):
            raise problems[0]
        if problems:
            warn(f"Skipped {counted(Counter(problem.reason for problem in problems))}.")
        return equipped

    def _task(self, prompt: Prompt) -> str:
        """Besides its prompt, a row can change an episode only by choosing the class, and through `reset`."""
        name = None if None in self.toolkits else prompt.columns[_NAME_COLUMN]
        return digest([name, sorted(self.for_reset(prompt, prompt.columns).items())])

    def for_reset(self, prompt: Prompt, row: Mapping[str, Any]) -> dict[str, Any]:
        """As in TRL, the column that chooses the class is not passed on."""
        is_passed = None in self.toolkits
        takes = self.toolkit(prompt).reset_takes
        return {k: v for k, v in row.items() if takes(k) and (is_passed or k != _NAME_COLUMN)}
