import csv
import json
from xml.etree import ElementTree

import openpyxl
import pytest
from labelling.pair_files import answers, make_file, make_pair
from outputs import rows

import kleash
from kleash import InputError
from kleash.data.records import Prompt
from kleash.labelling.store import LabelFile

RISKY = ["=1+1", " +SUM(A1)", "-2+3", "@x", "\t=2", "#N/A", "007", "a\x00\uffffb", "😀" * 20_000]


def sheet_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save(path, filled, delimiter=","):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(filled[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(filled)
    return path


def good_side(row):
    return "left" if "good" in row["left"] else "right"


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def test_cells_are_text_and_answers_come_back_from_a_workbook_whose_texts_changed(tmp_path):
    file = make_file(tmp_path, [make_pair(n, prompt=Prompt(text)) for n, text in enumerate(RISKY)])
    kleash.label(file.path, export=tmp_path / "out.xlsx")
    kleash.label(file.path, export=tmp_path / "out.csv")
    book = openpyxl.load_workbook(tmp_path / "out.xlsx")
    body = list(book.active.iter_rows(min_row=2))

    assert {cell.data_type for row in body for cell in row[:4]} == {"s"}
    assert [row[1].value for row in body[:7]] == RISKY[:7]
    assert len(body[-1][1].value.encode("utf-16-le")) // 2 < 32_767
    in_csv = sheet_rows(tmp_path / "out.csv")
    assert [row["prompt"] for row in in_csv[:5]] == [f"'{text}" for text in RISKY[:5]]
    assert "secret" not in str(in_csv) and set(map(good_side, in_csv)) == {"left", "right"}

    for _, prompt, left, right, winner, _ in body:
        winner.value = good_side({"left": left.value})
        prompt.value = left.value = right.value = 7
    book.save(tmp_path / "out.xlsx")
    kleash.label(file.path, answers=tmp_path / "out.xlsx", name="x")
    assert answers(file) == [{"x": "a"}] * len(RISKY)
    assert [pair.prompt.content for pair in file.pairs()] == RISKY
    with pytest.raises(InputError, match="may hold answers"):
        kleash.label(file.path, export=tmp_path / "out.xlsx")


def test_a_sorted_sheet_imports_once_and_a_corrected_one_replaces_its_answers(tmp_path):
    file, sheet = make_file(tmp_path, 5), tmp_path / "out.csv"
    kleash.label(file.path, export=sheet)
    filled = sheet_rows(sheet)
    for row, winner in zip(
        filled, [good_side(filled[0]).upper(), "Both bad", "tie ", "skip", ""], strict=True
    ):
        row["winner"] = winner
    filled[2]["name"] = "y"
    save(sheet, filled[::-1], ";")

    with pytest.raises(InputError, match="Pass --name"):
        kleash.label(file.path, answers=sheet)
    kleash.label(file.path, answers=sheet, name="x")
    assert answers(file) == [{"x": "a"}, {"x": "both-bad"}, {"y": "tie"}, {"x": "skip"}, {}]
    once = file.path.read_bytes()
    assert "0 new, 0 changed, 4 there" in str(kleash.label(file.path, answers=sheet, name="x"))
    assert file.path.read_bytes() == once
    filled[0]["winner"] = "tie"
    assert "0 new, 1 changed" in str(kleash.label(file.path, answers=save(sheet, filled), name="x"))
    assert answers(file)[0] == {"x": "tie"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"winner": "-1"}, "expected left, right"),
        ({"pair": "p0"}, 'has no pair "p0"'),
        ({"pair": ""}, 'no "pair"'),
        ({"winner": "right"}, "another answer above"),
    ],
)
def test_one_bad_row_imports_nothing_unless_it_may_be_skipped(tmp_path, change, message):
    file, sheet = make_file(tmp_path, 1), tmp_path / "out.csv"
    kleash.label(file.path, export=sheet)
    row = {**sheet_rows(sheet)[0], "winner": "tie"}
    save(sheet, [row, {**row, **change}])

    with pytest.raises(InputError, match=f"out.csv, row 3: .*{message}"):
        kleash.label(file.path, answers=sheet, name="x")
    assert answers(file) == [{}]
    kleash.label(file.path, answers=sheet, name="x", skip_bad_rows=True)
    assert answers(file) == [{"x": "tie"}]


def test_label_studio_gets_tasks_that_fit_its_config_and_only_people_s_answers_come_back(tmp_path):
    file = make_file(tmp_path, 3)
    kleash.label(file.path, export=tmp_path / "tasks.json")
    tasks = json.loads((tmp_path / "tasks.json").read_text())
    config = ElementTree.parse(tmp_path / "tasks.xml")
    assert {text.get("value") for text in config.iter("Text")} == {f"${k}" for k in tasks[0]["data"]} - {
        "$pair"
    }

    def annotation(who, choice, **rest):
        assert choice in [each.get("value") for each in config.iter("Choice")]
        return {"completed_by": who, "result": [{"value": {"choices": [choice]}}], **rest}

    first = good_side(tasks[0]["data"])
    tasks[0]["annotations"] = [annotation(1, first), annotation({"email": "y@example.test"}, "both bad")]
    tasks[1]["annotations"] = [annotation(1, "left", was_cancelled=True)]
    tasks[2] |= {"annotations": [], "predictions": [annotation(None, "left")]}
    (tmp_path / "done.json").write_text(json.dumps(tasks))
    kleash.label(file.path, answers=tmp_path / "done.json")
    assert answers(file) == [{"Label Studio user 1": "a", "y@example.test": "both-bad"}, {}, {}]

    flat = {**tasks[1]["data"], "id": 12, "annotator": 2, "winner": "tie"}
    kleash.label(file.path, answers=save(tmp_path / "done.csv", [flat]))
    assert answers(file)[1] == {"Label Studio user 2": "tie"}


def test_a_plain_file_becomes_a_label_file_and_keeps_every_key(tmp_path):
    own = {"id": 1, "prompt": "Hi", "system": "Be brief.", "response_1": "x", "response_2": "", "format": "m"}
    path = write(tmp_path / "mine.jsonl", [own, own])
    kleash.label(path, export=tmp_path / "out.csv")

    first, second = LabelFile(path).pairs()
    assert first.id != second.id
    assert (first.prompt.text, first.reply_a, first.reply_b) == ("system: Be brief.\n\nuser: Hi", "x", "")
    assert first.prompt.columns == own
    assert rows(path)[0]["id"] == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mine.csv", "prompt,reply_a,reply_b\nHi,x,y\n"),
        ("mine.json", '[{"prompt": "Hi", "responses": ["x", "y"]}]'),
        ("mine.jsonl", '{"prompt": "Hi", "chosen": "x", "rejected": "y"}\n'),
        ("mine.jsonl", '// a note\n{"prompt": "Hi", "reply_a": "x", "reply_b": "y"}\n'),
    ],
)
def test_a_file_that_cannot_take_labels_is_left_alone_and_out_takes_its_pairs_once(tmp_path, name, content):
    path, out = tmp_path / name, tmp_path / "labels.jsonl"
    path.write_text(content)
    with pytest.raises(InputError, match="Pass --out"):
        kleash.label(path)
    for sheet in ("one.csv", "two.csv"):
        kleash.label(path, out=out, export=tmp_path / sheet)

    assert path.read_text() == content
    assert [(p.prompt.content, p.reply_a, p.reply_b, p.labels) for p in LabelFile(out).pairs()] == [
        ("Hi", "x", "y", ())
    ]


def test_a_file_with_no_pairs_is_refused(tmp_path):
    with pytest.raises(InputError, match="no pair to label"):
        kleash.label(write(tmp_path / "mine.jsonl", [{"prompt": "Hi", "completion": "x"}]))


def test_pairs_whose_winners_are_numbers_can_be_copied_with_the_flag_that_the_error_names(tmp_path):
    path, out = tmp_path / "mine.csv", tmp_path / "labels.jsonl"
    path.write_text("prompt,reply_a,reply_b,label\nHi,x,y,0\n")
    with pytest.raises(InputError, match="Pass --winners"):
        kleash.label(path, out=out, export=tmp_path / "sheet.csv")
    result = kleash.label(path, out=out, export=tmp_path / "sheet.csv", winners={0: "A", 1: "B"})
    assert result.labels == {"pairs": 1, "waiting": 1, "labellers": [], "agreement": []}
