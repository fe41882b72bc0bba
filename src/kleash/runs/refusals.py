"""When a folder holds a run with other settings: the flags that get what was wanted."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kleash.runs.files import as_plain, to_json
from kleash.settings.base import flag_name, recorded
from kleash.settings.inspection import AuditSettings

# The flag that names the model from which each training command starts.
_STARTS_FROM = {"ppo": "policy", "dpo": "policy", "sft": "policy", "reward": "base"}
# These change only how the result is judged, which an audit can do again.
_OF_THE_VERDICT = (
    *("judge", "judge_format", "judge_rubric"),
    *("eval_prompts", "eval_size", "eval_temperature", "verifiable"),
)


def quoted(value: Any) -> str:
    """As it is typed in a shell."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    text = value.replace("\n", "\\n") if isinstance(value, str) else json.dumps(value)
    return shlex.quote(text)


def _is_object(value: Any) -> bool:
    """Whether a recorded setting only names an object that was passed from Python."""
    return any(map(_is_object, value)) if isinstance(value, list) else str(value).startswith("<")


def as_flag(name: str, value: Any) -> str:
    """A recorded setting, as it is given on the command line."""
    if isinstance(value, bool):
        return flag_name(name if value else f"no_{name}")
    if isinstance(value, dict):
        value = [f"{key}={one if isinstance(one, str) else json.dumps(one)}" for key, one in value.items()]
    return " ".join([flag_name(name), *map(quoted, value if isinstance(value, list) else [value])])


def going_back(names: Sequence[str], stored: Mapping[str, Any]) -> str:
    """What to do to a command, so that these settings are as they were."""
    actions: dict[str, list[str]] = {"pass": [], "pass its first": [], "leave out": []}
    for name in names:
        if (value := stored.get(name)) in (None, [], {}):
            actions["leave out"].append(flag_name(name))
        elif _is_object(value):
            actions["pass its first"].append(flag_name(name))
        else:
            actions["pass"].append(as_flag(name, value))
    return " and ".join(f"{action} {' '.join(flags)}" for action, flags in actions.items() if flags)


def _reference(stored: Mapping[str, Any]) -> str:
    reference = stored.get("reference") or stored["policy"]
    return "FIRST_REFERENCE" if _is_object(reference) else quoted(reference)


def new_run_from(path: Path, command: str, stored: Mapping[str, Any]) -> str:
    """The flags of a run that starts from this one's model, and measures KL from the same reference."""
    reference = f" --reference {_reference(stored)}" if "reference" in stored else ""
    return f"{as_flag(_STARTS_FROM[command], path)}{reference} --out {_sibling(path)}"


def _sibling(path: Path, ending: str = "") -> str:
    """A folder beside this one that does not exist yet."""
    folder = path if path.name not in ("", "..") else path.resolve()
    names = (f"{folder.name}{ending}{f'-{n}' * (n > 1)}" for n in range(1, 1000))
    return quoted(next((one for one in map(folder.with_name, names) if not one.exists()), "NEW"))


@dataclass(frozen=True)
class Refusal:
    path: Path
    command: str
    stored: Mapping[str, Any]
    now: Mapping[str, Any]
    is_finished: bool
    saved_steps: Sequence[int]

    def of_settings(self, names: Sequence[str]) -> str:
        changes = [
            f"{flag_name(name)} was {to_json(self.stored[name]) if name in self.stored else 'not set'} "
            f"and is now {to_json(self.now[name])}"
            for name in names
        ]
        return self._message(names, changes, going_back(names, self.stored))

    def of_contents(self, names: Sequence[str]) -> str:
        """For data and models, which are known by fingerprint, and may have changed under the same name."""
        renamed = [name for name in names if self.stored.get(name) != self.now.get(name)]
        edited = [name for name in names if name not in renamed]
        # The reference is by default the policy, and then changes with it.
        edited = [name for name in edited if self.stored.get(name) is not None] or edited * (not renamed)
        restore = [f"restore {flag_name(name)} as it was" for name in edited]
        back = " and ".join(filter(None, [going_back(renamed, self.stored), *restore]))
        return self._message(names, [f"{flag_name(name)} has changed" for name in names], back)

    def _message(self, names: Sequence[str], changes: Sequence[str], back: str) -> str:
        return "\n".join(
            [
                f"{self.path} holds a different run: {'; '.join(changes)}.",
                f"  To {'use that run' if self.is_finished else 'resume that run'}, {back}.",
                *(f"  {way}" for way in self._ways(set(names))),
                f"  To start again with the new settings, pass --out {_sibling(self.path)}.",
            ]
        )

    def _ways(self, names: set[str]) -> Iterator[str]:
        if self.command not in _STARTS_FROM:
            return
        run, once = quoted(self.path), "" if self.is_finished else " once it has finished"
        if names == {"steps"}:
            steps = ", ".join(map(str, self.saved_steps)) or "none"
            step = self.now["steps"] if self.now["steps"] in self.saved_steps else "N"
            yield (
                f"A run can be extended, but not shortened. For an earlier step's model (kept: {steps}), "
                f"run: kleash export {run} --step {step} --out DIR"
            )
        elif names == {"export_dtype"}:
            dtype = self.now["export_dtype"]
            yield f"For its model in {dtype}{once}, run: kleash export {run} --dtype {dtype} --out DIR"
        elif names == {"judge"} and self.now["judge"] is None:
            yield "A judge stays part of a run's command."
        elif names <= {*_OF_THE_VERDICT} and "reference" in self.stored:
            yield f"To judge its model in the new way{once}, run: {self._audit()}"
        elif _STARTS_FROM[self.command] not in names:
            flags = new_run_from(self.path, self.command, {**self.stored, **self._new_reference(names)})
            yield f"To train on from its model with the new settings{once}, pass {flags}."

    def _new_reference(self, names: set[str]) -> dict[str, Any]:
        return {"reference": self.now["reference"]} if "reference" in names else {}

    def _audit(self) -> str:
        now = self.now
        prompts = now.get("eval_prompts") or now.get("prompts") or now.get("eval_data") or now["data"]
        usual = as_plain(recorded(AuditSettings("", "", Path())))
        shared = {name: now[name] for name in usual if name in now and now[name] != usual[name]}
        given = {**{name: value for name, value in shared.items() if name != "out"}, "prompts": prompts}
        flags = [
            f"{flag_name(name)} {name.upper()}" if _is_object(value) else as_flag(name, value)
            for name, value in given.items()
        ]
        sides = f"--before {_reference(self.stored)} --after {quoted(self.path)}"
        return f"kleash audit {sides} {' '.join(flags)} --out {_sibling(self.path, '-audit')}"
