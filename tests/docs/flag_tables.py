"""The tables of docs/commands.md, from the parsers behind `--help`. Run this file to write them."""

import argparse
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

from kleash.cli import COMMANDS, main

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"
_MARK = "<!-- The rest is written by tests/docs/flag_tables.py, from src/kleash/settings. -->\n"
_OWN = ("Required", "Settings")


@cache
def parser_of(command):
    with patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown, suppress(SystemExit):
        main([command, "--help"])
    return shown.call_args.args[0]


def flags_of(command):
    return {flag for action in parser_of(command)._actions for flag in action.option_strings}


def _usage(action):
    value = f"{action.metavar or ''}{'...' if action.nargs in ('+', '*') else ''}"
    return " ".join(filter(None, [*action.option_strings[:1], value]))


def _groups(command):
    """Under each heading, each flag's usage and help. The page's opening covers `--help` and `--config`."""
    return {
        group.title: {_usage(action): action.help % () for action in group._group_actions}
        for group in parser_of(command)._action_groups
        if group._group_actions and group.title != "options"
    }


def _table(rows):
    cells = ([f"`{usage}`", meaning] for usage, meaning in rows.items())
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells]
    return "\n".join(["| Flag | Meaning |", "|---|---|", *lines]) if rows else ""


def _linked(names, style="{}"):
    return ", ".join(f"[{style.format(name)}](#{name.lower().replace(' ', '-')})" for name in names)


def _command(name):
    groups = _groups(name)
    own = {usage: meaning for heading in _OWN for usage, meaning in groups.get(heading, {}).items()}
    shared = sorted(heading for heading in groups if heading not in _OWN)
    also = f"It also takes these shared flags: {_linked(shared)}." if shared else ""
    if name == "sweep":
        lacks = ", ".join(f"`{flag}`" for flag in sorted(flags_of("ppo") - flags_of(name)))
        also = f"It also takes the flags of {_linked(['ppo'], '`{}`')}, except {lacks}."
        own = {usage: meaning for usage, meaning in own.items() if usage.split()[0] not in flags_of("ppo")}
    usage = " ".join(["kleash", name, *groups.get("Required", ())])
    return [f"### `{name}`", f"{COMMANDS[name][1]}.", f"`{usage}`", _table(own), also]


def _shared():
    takers, rows = defaultdict(list), {}
    for name in COMMANDS:
        for heading, flags in _groups(name).items():
            if heading not in _OWN:
                assert rows.setdefault(heading, flags) == flags, f"{name} has its own flags for {heading}"
                takers[heading].append(name)
    for heading in sorted(rows):
        yield from (
            f"### {heading}",
            f"For {_linked(takers[heading], '`{}`')}.",
            _table(rows[heading]),
        )


def current_page():
    opening = PAGE.read_text(encoding="utf-8").partition(_MARK)[0] + _MARK
    commands = [part for name in COMMANDS for part in _command(name)]
    parts = ["## Each command", _linked(COMMANDS, "`{}`"), *commands, "## Shared flags", *_shared()]
    return opening + "\n" + "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
