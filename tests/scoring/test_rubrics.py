"""Reading a rubric, and what its points come to."""

import json

import pytest

from kleash.data.records import Prompt
from kleash.errors import InputError
from kleash.scoring.criteria import Criterion
from kleash.scoring.rubrics import Rubric, rubric_score

WANTED = [("Is polite.", 2), ("Names a café, or a bar.", 1), ("Blames the customer.", -1.5)]
ITEMS = [{"criterion": text, "points": points, "tags": ["x"]} for text, points in WANTED]
LINES = ["Is polite. (2 points)", "Names a café, or a bar.", "Blames the customer. (-1.5 points)"]


def read(source, **columns):
    prompt = Prompt("?", columns=columns, place="data, row 3")
    return [(one.text, one.points) for one in Rubric(source, "--rubric").criteria(prompt)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.txt", "\n\n".join(LINES)),
        ("windows.txt", "\r\n".join(LINES).encode("utf-16")),
        ("list.md", f"```\n1. {LINES[0]}\n2) Names a café,\n   or a bar.\n- [ ] {LINES[2]}\n```"),
        ("wrapped.txt", f"{LINES[0]}\nNames a café,\nor a bar.\n{LINES[2].replace('-', '−')}"),
        ("signed.md", "- [+2] Is polite.\n- Names a café, (1 pt) or a bar.\n- Blames the customer. (-1,5)"),
        (
            "words.txt",
            "2 points: Is polite.\nNames a café, or a bar. (weight: 1)\nBlames the customer. - -1.5 pts",
        ),
        ("pasted.txt", "\n".join(f"{text}\t{points}" for text, points in WANTED)),
        ("table.md", "| Criterion | Points |\n|---|--:|\n" + "\n".join(f"| {t} | {p} |" for t, p in WANTED)),
        ("verifiers.toml", "".join(f'[[criteria]]\ntext = "{t}"\nweight = {p}\n' for t, p in WANTED)),
        ("strings.json", json.dumps(LINES)),
        ("healthbench.json", json.dumps({"rubrics": ITEMS})),
        ("titled.json", json.dumps({"title": "Support", "text": "For agents", "criteria": ITEMS}, indent=1)),
        ("json.txt", json.dumps(ITEMS)),
        (
            "verifiers.jsonl",
            "\n".join(json.dumps({"name": t[:2], "text": t, "weight": p}) for t, p in WANTED),
        ),
        (
            "german.csv",
            "Criterion;Points\n" + "\n".join(f"{t};{str(p).replace('.', ',')}" for t, p in WANTED),
        ),
        ("excel.txt", "criterion\tpoints\n" + "\n".join(f"{text}\t{points}" for text, points in WANTED)),
    ],
)
def test_every_form_of_file_gives_the_same_criteria(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert read(str(tmp_path / name)) == WANTED


AS_LISTS = {key: [item[key] for item in ITEMS] for key in ITEMS[0]}


@pytest.mark.parametrize("cell", [ITEMS, AS_LISTS, json.dumps(ITEMS), repr(ITEMS), LINES, "\n".join(LINES)])
def test_a_column_takes_the_same_forms(cell):
    assert read("rubrics", rubrics=cell) == read("info.checks", info={"checks": cell}) == WANTED
    assert read("rubrics", rubrics=None) == read("rubrics", rubrics=[]) == []


def test_a_heading_is_asked_with_each_item_under_it():
    assert read("r", r="# Support\nThe reply is:\n- polite\n- brief\n\n## It avoids\n- jargon (2 pts)") == [
        ("Support: The reply is: polite", 1),
        ("Support: The reply is: brief", 1),
        ("Support: It avoids: jargon", 2),
    ]


@pytest.mark.parametrize(
    ("cell", "texts"),
    [
        ("- Avoids:\n  - blame\n- Is polite", ["Avoids: blame", "Is polite"]),
        ("- Avoids\n  - blame\n  - jargon", ["Avoids: blame", "Avoids: jargon"]),
        ("- Avoids:\n- blame\n- Has:\n- a name", ["Avoids: blame", "Has: a name"]),
        (
            "## Avoids\n### Tone\n- blame\n### Words\n- jargon",
            ["Avoids: Tone: blame", "Avoids: Words: jargon"],
        ),
        ("1. Avoids (2 points):\n   - blame\n   - jargon", ["Avoids: blame; jargon"]),
        ('1. Says:\n   "hello"\n2. Is brief', ['Says: "hello"', "Is brief"]),
        ("The reply is polite\nit is brief", ["The reply is polite", "it is brief"]),
        ("Gives the year: 1990\nGives the count: 3", ["Gives the year: 1990", "Gives the count: 3"]),
        ([{"criterion": "Tone", "description": "Is polite"}], ["Tone: Is polite"]),
    ],
)
def test_a_criterion_has_its_own_words_and_no_others(cell, texts):
    assert [text for text, _ in read("r", r=cell)] == texts


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [
        ([{"criterion": "a", "points": "many"}], 'item 1: the points are "many"'),
        ([{"criterion": "a", "points": "1,500"}], "the points are"),
        ([{"criterion": "a", "points": "1.200"}], "may be thousands"),
        ("# Tone (2 points)\n- polite", "a heading has points"),
        ([{"criterion": "a", "points": 0}], "other than 0"),
        ([{"criterion": "a", "points": True}], "the points are"),
        ([{"criterion": "a", "points": "nan"}], "the points are"),
        ([{"criterion": "a", "points": 2}, {"criterion": "b", "points": ""}], 'item 2: "points" gives no'),
        ([{"criterion": "a", "pionts": 2}], '"pionts" gives no points'),
        ([{"criterion": "a", "max_points": 2}], '"max_points" gives no points'),
        ([{"text": "a", "choices": ["bad", "fair", "good"]}], "only yes or no"),
        ("Is polite: 2\nBlames: -3", "If those are points"),
        ("+2 Is polite\n-3 Blames", "If those are points"),
        ([{"rule": "a"}], 'no text under "criterion". It has rule'),
        ([3], "item 1 is 3"),
        ('[{"criterion": "a", ', "not valid JSON"),
        ("a (1 point)\na (-1 point)", "both earns and loses"),
        ("(2 points)", "no text"),
        ("- polite\n\nBe strict.", 'line 3: "Be strict." has no criterion under it'),
    ],
)
def test_a_bad_cell_is_refused_with_its_place(cell, complaint):
    with pytest.raises(InputError, match=f'--rubric: data, row 3, "r".*{complaint}'):
        read("r", r=cell)


def test_a_name_that_gives_no_criteria_is_refused(tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "data.json").write_text(json.dumps([{"prompt": one, "rubrics": ITEMS} for one in "ab"]))
    (tmp_path / "bad.toml").write_text("[[criteria")
    for source, complaint in {
        "data.json": "the name of the column",
        "bad.toml": "not valid TOML",
        "empty.txt": "no criteria",
        "emty.txt": "Did you mean",
        "a.yaml": "save",
    }.items():
        with pytest.raises(InputError, match=complaint):
            read(str(tmp_path / source))
    with pytest.raises(InputError, match=r"neither a file nor a column.*Did you mean checks"):
        Rubric("cheks", "--rubric").check([Prompt("?", columns={"checks": "a"})])


@pytest.mark.parametrize(
    ("points", "met", "score"),
    [
        ((7, 5, 10, -6), (1, 0, 1, 1), 11 / 22),
        ((7, 5, 10, -6), (1, 1, 1, 0), 1),
        ((2, 0), (0, 1), 0),
        ((2, -6), (0, 1), -3),
        ((-1, -3), (0, 1), -0.75),
    ],
)
def test_the_score_is_the_points_met_over_all_positive_points(points, met, score):
    grades = {Criterion(str(one), one): bool(is_met) for one, is_met in zip(points, met, strict=True)}
    assert rubric_score(grades) == score
