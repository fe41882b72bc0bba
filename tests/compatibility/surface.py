"""All that users may rely on, as lines under headings. `make surface` adds the new ones to `surface.txt`."""

import dataclasses
import inspect
import json
import tempfile
import typing
from pathlib import Path

from compatibility.tour import Tour, take_tour
from outputs import rows

import kleash
from kleash.cli import COMMANDS, declaration_of
from kleash.data.columns import ROLES
from kleash.data.labels import Answer
from kleash.diagnosis.finding import FindingKind
from kleash.labelling.blind import Choice
from kleash.labelling.server import build_app
from kleash.settings.flags import _parser
from kleash.settings.recipe_keys import FILLED, STAGES, WORDS, Plan

PINNED = Path(__file__).with_name("surface.txt")
HEADER = "# The released surface. `make surface` adds lines; none is ever changed or removed.\n"
# What is under these keys is named by the user's data, or depends on which finding it is.
OPEN_ENDED = {
    *("evidence", "example", "columns", "skipped", "first_skipped", "cut", "odd_text", "unusable"),
    *("answers", "people.labellers", "settings", "resolved", "inputs", "made_with", "checksums"),
}


def choices_in(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for part in typing.get_args(hint) for choice in choices_in(part)]


def settings_of(declaration):
    """Each setting's name, its `name = default`, and its choices."""
    hints = typing.get_type_hints(declaration)
    for field in dataclasses.fields(declaration):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        default = default.as_posix() if isinstance(default, Path) else default
        spelled = field.name if default is dataclasses.MISSING else f"{field.name} = {default!r}"
        yield field.name, spelled, [f"{field.name} may be {one!r}" for one in choices_in(hints[field.name])]


def function(command):
    signature = inspect.signature(getattr(kleash, command))
    settings = {name: rest for name, *rest in settings_of(declaration_of(command))}
    for place, (name, parameter) in enumerate(signature.parameters.items(), 1):
        spelled, choices = settings[name]
        yield f"{'keyword' if parameter.kind is parameter.KEYWORD_ONLY else f'argument {place}'}: {spelled}"
        yield from choices
    yield from (f"result.{name}" for name in attributes(signature.return_annotation))


def attributes(result_class):
    names = {*dir(result_class), *(field.name for field in dataclasses.fields(result_class))}
    return sorted(name for name in names if not name.startswith("_"))


def flags(command):
    parser, _ = _parser(declaration_of(command), command, "")
    for action in parser._actions:
        takes = {0: "", "+": " VALUE...", "*": " VALUE..."}.get(action.nargs, " VALUE")
        yield from (f"{flag}{takes}" for flag in action.option_strings or [f"positional {action.dest}:"])


def recipe_keys(declaration, filled):
    return [spelled for name, spelled, _ in settings_of(declaration) if name not in {*filled, "tokenizer"}]


def routes():
    for rule in build_app(session=None).url_map.iter_rules():
        yield from (f"{method} {rule.rule}" for method in sorted(rule.methods - {"HEAD", "OPTIONS"}))


def keys(value, path="", depth=9):
    """Every key of a JSON value, as a path with dots. A list stands for its items."""
    if isinstance(value, list):
        for item in value:
            yield from keys(item, path, depth)
    elif isinstance(value, dict) and depth and not {path, path.rpartition(".")[2]} & OPEN_ENDED:
        for key, item in value.items():
            yield (inner := f"{path}.{key}".lstrip("."))
            yield from keys(item, inner, depth - 1)


def outputs(tour: Tour):
    for command, result in tour.results.items():
        out = getattr(result, "out", None)
        if out is not None and out.is_dir():
            yield f"folder of {command}", sorted(path.name for path in out.glob("[!.]*"))
    for title, (path, depth) in tour.files.items():
        content = rows(path) if path.suffix == ".jsonl" else json.loads(path.read_bytes())
        yield f"keys of {title}", keys(content, depth=depth)
    yield "keys of check --json", keys([json.loads(text) for text in tour.checks])
    yield "keys of the label server's answers", keys(tour.views)
    yield "what a reward function is offered", tour.offered
    yield "exit codes", [f"{code} {when}" for when, code in tour.exit_codes.items()]


def surface(tour: Tour):
    sections = [("kleash.__all__", kleash.__all__)]
    for error in (kleash.KleashError, kleash.InputError):
        sections += [(f"kleash.{error.__name__}", [f"is a {kind.__name__}" for kind in error.__mro__[1:-2]])]
    for command in COMMANDS:
        sections += [(f"kleash.{command}()", function(command)), (f"kleash {command}", flags(command))]
    sections += [("recipe", recipe_keys(Plan, ()))]
    for stage, declaration in STAGES.items():
        words = [f"{key} may be {word!r}" for (table, key), word in WORDS.items() if table == stage]
        sections += [(f"recipe [{stage}]", [*recipe_keys(declaration, FILLED[stage]), *words])]
    sections += [
        ("roles of --columns", ROLES),
        ("kinds of finding", choices_in(FindingKind)),
        ("answers in a label file", choices_in(Answer)),
        (
            "routes of the label server",
            [*routes(), *(f"choice may be {one!r}" for one in choices_in(Choice))],
        ),
        *outputs(tour),
    ]
    return {title: list(dict.fromkeys(lines)) for title, lines in sections}


def read(path):
    blocks = (block.strip().splitlines() for block in path.read_text(encoding="utf-8").split("\n## ")[1:])
    return {title: lines for title, *lines in blocks}


def lacking(these, among):
    return [
        f"{title}: {line}" for title in these for line in these[title] if line not in among.get(title, ())
    ]


def add_to(path, now):
    pinned = read(path)
    merged = {title: dict.fromkeys([*pinned.get(title, ()), *now.get(title, ())]) for title in pinned | now}
    blocks = ("\n".join([f"\n## {title}", *lines, ""]) for title, lines in merged.items())
    path.write_text(HEADER + "".join(blocks), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = surface(take_tour(Path(folder)))
    print("\n".join(f"Added {line}" for line in lacking(found, read(PINNED))) or "Nothing is new.")
    add_to(PINNED, found)
