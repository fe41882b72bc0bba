"""A settings class as flags and as a TOML file."""

import argparse
import ast
import inspect
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

from kleash.errors import InputError, brief
from kleash.settings.base import Flag, flag_name
from kleash.settings.other_names import suggest_setting
from kleash.settings.shared import Training


class _Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # As in Python 3.14: what starts like a negative number, such as "-3=A", is a value and no flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _parser(declaration: Any, program: str, summary: str) -> tuple[_Parser, list[str]]:
    """The parser, and its flags."""
    parser = _Parser(program, description=f"{summary}.", allow_abbrev=False)
    hints = get_type_hints(declaration, include_extras=True)
    groups = {"Required": parser.add_argument_group("Required")}
    declared = {field.name: field for field in fields(declaration)}
    positional, flags = [], ["--config"]
    for name, (heading, description) in _descriptions(declaration).items():
        field, parts = declared[name], list(_parts(hints[name]))
        flag = next((part for part in parts if isinstance(part, Flag) and part.positional), None)
        flag = flag or next((part for part in parts if isinstance(part, Flag)), Flag())
        if flag.python_only:
            continue
        if field.default is MISSING and field.default_factory is MISSING:
            heading = "Required"
        if heading not in groups:
            groups[heading] = parser.add_argument_group(heading)
        options: dict[str, Any] = {
            **_options(parts, flag),
            "help": _help(description, field.default),
            "default": None,
        }
        if flag.positional:
            positional.append(options["metavar"] or name.upper())
            options.update(nargs="*" if "nargs" in options else "?", action="store", metavar=positional[-1])
        flags += (
            groups[heading]
            .add_argument(name if flag.positional else flag_name(name), **options)
            .option_strings
        )
    parser.add_argument(
        "--config",
        metavar="FILE.toml",
        help="Read settings from a TOML file, whose keys are the flags' names. Flags override the file.",
    )
    if issubclass(declaration, Training):
        flags.append("--dry-run")
        parser.add_argument(
            "--dry-run",
            action="store_true",
            default=None,
            help="Print the memory estimate and stop. No data or weights are read, and nothing is written.",
        )
    parser.usage = " ".join(["%(prog)s", *positional, "[flags]"])
    return parser, flags


def _descriptions(declaration: Any) -> dict[str, tuple[str, str]]:
    """Each field's heading and help. A command's own fields come first.

    The help is the string under the field. The heading of a shared group of settings is its docstring.
    """
    described: dict[str, tuple[str, str]] = {}
    for owner in declaration.__mro__[:-1]:
        is_shared = owner.__module__.endswith((".shared", ".reading")) or owner.__name__ == "Supervised"
        heading = owner.__doc__.rstrip(".") if is_shared else "Settings"
        body = ast.parse(inspect.getsource(owner)).body[0].body  # type: ignore[attr-defined]
        for line, below in pairwise(body):
            if isinstance(line, ast.AnnAssign) and isinstance(below, ast.Expr):
                text = " ".join(ast.literal_eval(below.value).split())
                described.setdefault(ast.unparse(line.target), (heading, text))
    return {**described, **{f.name: ("Settings", "") for f in fields(declaration) if f.name not in described}}


def read_flags(declaration: Any, program: str, summary: str, arguments: Sequence[str]) -> dict[str, Any]:
    """The values that were given, still to be validated. Flags override the file."""
    parser, flags = _parser(declaration, program, summary)
    hints = get_type_hints(declaration, include_extras=True)
    parsed, unknown = parser.parse_known_args(arguments)
    if unknown:
        word = unknown[0].partition("=")[0]
        names = [flag.removeprefix("--").replace("-", "_") for flag in flags]
        is_name = word.startswith("-") or "=" in unknown[0]
        advice = suggest_setting(word, names, flag_name) if is_name else ""
        raise InputError(f'{program} does not take "{word}".{advice or f" See {program} --help."}')
    given = {name: value for name, value in vars(parsed).items() if value not in (None, [])}
    config = read_config(Path(given.pop("config")), list(hints)) if "config" in given else {}
    for field in fields(declaration):
        is_positional = any(isinstance(part, Flag) and part.positional for part in _parts(hints[field.name]))
        if is_positional and field.name not in {**config, **given}:
            parser.error(f"Give {program} its {field.name}")
    for name, value in given.items():
        if any(get_origin(part) is dict for part in _parts(hints.get(name))):
            given[name] = dict(_key_and_value(flag_name(name), item) for item in value)
        elif name == "stop":
            given[name] = [text.replace("\\n", "\n").replace("\\t", "\t") for text in value]
    return {**config, **given}


def _parts(hint: Any) -> Iterator[Any]:
    """The types and notes in a hint, with `Annotated` and unions opened up."""
    if get_origin(hint) in (Annotated, Union, UnionType):
        for part in get_args(hint):
            yield from _parts(part)
    else:
        yield hint


def _options(parts: list[Any], flag: Flag) -> dict[str, Any]:
    if bool in parts:
        return {"action": argparse.BooleanOptionalAction}
    choices = next((get_args(part) for part in parts if get_origin(part) is Literal), ())
    by_type = next(
        (name for kind, name in ((int, "N"), (float, "X"), (Path, "PATH"), (str, "TEXT")) if kind in parts),
        None,
    )
    options: dict[str, Any] = {"metavar": flag.metavar or "|".join(choices) or by_type}
    if any(get_origin(part) in (tuple, list, dict) for part in parts):
        options.update(nargs="+", action="extend")
    return options


def _help(description: str, default: Any) -> str:
    is_worth_showing = default is not MISSING and default is not False and default not in (None, ())
    shown = f" Default: {'on' if default is True else default}." if is_worth_showing else ""
    return (description + shown).replace("%", "%%")


def _key_and_value(flag: str, item: str) -> tuple[str, Any]:
    key, equals, text = item.partition("=")
    if not equals:
        raise InputError(f'{flag} has "{item}"; expected KEY=VALUE.')
    if flag != "--template-options":
        return key, text
    try:
        return key, json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return key, text


def metavars(declaration: Any) -> dict[str, str | None]:
    """What each setting names, such as FILE, MODEL or SPEC."""
    return {
        name: next((part.metavar for part in _parts(hint) if isinstance(part, Flag)), None)
        for name, hint in get_type_hints(declaration, include_extras=True).items()
    }


def read_toml(path: Path, role: str) -> dict[str, Any]:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(
            f"{role} {path} cannot be read ({brief(error)}). Give a TOML file in UTF-8."
        ) from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The cause is often hard to see: a no-break space, a curly quote or a backslash.
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        raise InputError(
            f"{role} {path} cannot be read ({brief(error)}). Fix the line {line[:200]!a}. "
            "Text needs straight quotes, and a path with backslashes needs single ones."
        ) from None


def read_config(path: Path, known: Sequence[str]) -> dict[str, Any]:
    values = {key.replace("-", "_"): value for key, value in read_toml(path, "--config").items()}
    for key in values:
        if key not in known:
            raise InputError(f'{path}: unknown setting "{key}".{suggest_setting(key, known)}')
    return values
