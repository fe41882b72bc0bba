"""What the manual names exists: pages, headings, flags, functions and attributes."""

import inspect
import re
from dataclasses import MISSING, fields

import pytest
from docs.flag_tables import current_page, flags_of
from docs.pages import PAGES, ROOT, anchors, inline_code, links, read

import kleash
from kleash.cli import COMMANDS, declaration_of

_FLAG = re.compile(r"(?<![\w-])--[a-z-]*[a-z](?![\w-])")
# kleash's own, torchrun's, and those that the benchmark builds in a loop.
_OTHER_FLAGS = {"--version", "--shutdown-timeout", "--both", "--kleash", "--peer"}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in (link for link in links(read(page)) if "://" not in link):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(read(target)), link


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in links(read("README.md"))}
    assert set(PAGES) - listed == {"README.md"}


def test_flags_in_the_text_exist():
    scripts = "".join(
        map(read, [ROOT / "tests/fake_vllm.py", *ROOT.glob("studies/*.py"), ROOT / "benchmarks/__main__.py"])
    )
    known = _OTHER_FLAGS.union(re.findall(r'"(--[a-z-]+)"', scripts), *map(flags_of, COMMANDS))
    for page in PAGES:
        for code in inline_code(read(page)):
            command = code.removeprefix("kleash ").partition(" ")[0]
            allowed = flags_of(command) if command in COMMANDS else known
            assert set(_FLAG.findall(code)) <= allowed, f"{page}: {code}"


def test_the_flag_tables_are_current():
    assert read("docs/commands.md") == current_page(), "Run .venv/bin/python tests/docs/flag_tables.py"


@pytest.mark.parametrize("name", COMMANDS)
def test_a_function_is_documented_as_it_is(name):
    settings = fields(declaration_of(name))
    by_position = [one.name for one in settings if not one.kw_only]
    by_name = [one.name for one in settings if one.kw_only and one.default is one.default_factory is MISSING]
    call = f"{name}({', '.join([*by_position, *(['*', *by_name] if by_name else [])])})"
    result = inspect.signature(getattr(kleash, name)).return_annotation
    names = {*dir(result), *(field.name for field in fields(result))}
    attributes = {attribute for attribute in names if not attribute.startswith("_")}

    listing, _, meanings = read("docs/python.md").partition("## Attributes")
    row = re.search(rf"^\| `{re.escape(call)}` \|(.*)", listing, re.M)
    assert row, f"There is no row for {call}"
    assert set(inline_code(row[1])) == attributes
    assert attributes <= set(inline_code(" ".join(re.findall(r"^\|([^|]*)", meanings, re.M))))
