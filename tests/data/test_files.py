"""Files as people save them, damaged files, limits, and sources that are not files."""

import csv
import gzip
import itertools
import json
import tracemalloc
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from kleash.data import limits
from kleash.data.layouts import nested
from kleash.data.reader import read_comparisons, read_prompts, read_replies
from kleash.data.sources import binary, delimited, json_files, tables, text
from kleash.data.stream import open_rows
from kleash.errors import InputError
from kleash.settings.base import validated
from kleash.settings.flags import read_toml
from kleash.settings.reading import Comparisons, Reading

PLAIN = Reading()


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def texts(source, **settings):
    return [prompt.text for prompt in read_prompts(source, Reading(**settings)).records]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "one, two\r\n\r\n  \nNA \n"),
        ("p.txt", 'Prompt\r\n"one, two"\r\nNA\r\n'),
        ("p.txt", "id\tPrompt\r\n1\tone, two\r\n2\tNA\r\n"),
        ("p.csv", "prompt\none, two\nNA"),
        ("p.csv", 'Prompts\n\nprompt\n"one, two"\nNA'),
        ("p.csv", 'Exported,today\n# by me\nprompt\n"one, two"\nNA'),
        ("p.csv", "sep=;\nid;prompt;\n1;one, two;\n;;\nid;prompt;\n2;NA;\n"),
        ("p.csv", '```csv\nid, prompt\n1, "one, two"\n2, NA\n```'),
        ("p.csv", 'prompt,kind\n"one, two",question\nNA,input\n'),
        ("p", "id|prompt\r1|one, two\r2|NA"),
        ("p.json", '["one, two", "NA",]'),
        ("p.json", '{"prompt": "one, two"}\n{"PROMPT": "NA"}'),
        ("p.json", '{\n"prompt": "one, two"\n}\n{\n"prompt": "NA"\n}'),
        ("p.json", '{"version": 1, "data": [{"prompt": "one, two"}, {"prompt": "NA"}]}'),
        ("p.json", '{"prompts": ["one, two", "NA"]}'),
        ("p.json", '{"prompt": {"0": "one, two", "1": "NA"}}'),
        ("p.json", '{"id7": {"prompt": "one, two"}, "id8": {"prompt": "NA"}}'),
        ("p.jsonl", '// mine\n[{"prompt": "one, two"},\n{"prompt": "NA"}]'),
        ("p.jsonl", '[{"role": "user", "content": "one, two"}]\n\ufeff[{"role": "user", "content": "NA"}]'),
        ("p.jsonl", '"one, two"\n"NA"\n'),
    ],
)
def test_ways_to_save_two_prompts(save, name, content):
    assert texts(save(name, content)) == ["one, two", "NA"]


def test_cells_stay_text_and_places_are_spreadsheet_rows(save):
    path = save("p.csv", 'My title\n\nprompt,answer\n"a\nb",007\n\nnull,1e3\n')
    read = read_prompts(path, PLAIN)
    found = [(prompt.content, prompt.columns, prompt.place) for prompt in read.records]
    assert found == [("a\nb", {"answer": "007"}, "p.csv, row 4"), ("null", {"answer": "1e3"}, "p.csv, row 6")]
    assert "the header is in row 3" in read.summary()


def test_a_value_is_not_mistaken_for_the_header(save):
    path = save("p.csv", "topic,kind\ncats,other\ndogs,question\nfish,other\n")
    with pytest.raises(InputError, match='columns "topic", "kind"'):
        texts(path)
    assert texts(path, columns={"prompt": "topic"}) == ["cats", "dogs", "fish"]


def test_tsv_with_no_quoting_keeps_its_quotes(save):
    assert texts(save("p.tsv", 'prompt\tid\n"Hi" she said\t1\n"Go\t2\n')) == ['"Hi" she said', '"Go']


def test_chats_in_cells_as_json_or_as_pandas_writes_them(save):
    chat = [{"role": "user", "content": "it's"}, {"role": "assistant", "content": "so"}]
    cells = [json.dumps(chat), repr(chat), repr(chat).replace("}, {", "}\n {")]
    path = save("c.csv", "messages\n" + "".join('"' + cell.replace('"', '""') + '"\n' for cell in cells))
    assert read_replies(path, PLAIN).records == read_replies([chat] * 3, PLAIN).records


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("Привет, как дела", "cp1251"),
        ("こんにちは世界", "cp932"),
        ("zażółć gęślą", "cp1250"),
        ("Proč je nebe modré?", "cp1250"),
        ("Grüße, it’s déjà 5 €", "cp1252"),
        ("Perché il cielo è blu?", "cp1252"),
        ("Gökyüzü neden mavi? Açıklar mısın?", "cp1254"),
    ],
)
def test_a_legacy_encoding_is_detected_and_named(save, words, encoding):
    read = read_prompts(save("p.txt", f"plain\n{words}\n".encode(encoding)), PLAIN)
    assert [prompt.text for prompt in read.records] == ["plain", words]
    assert f'read as {encoding}, as in "{words[:3]}' in read.summary()


def test_a_named_encoding_applies_only_to_files_that_are_not_unicode(save):
    for saved_as in ("mac_roman", "utf-8", "utf-16"):
        assert texts(save("p.txt", "it’s café".encode(saved_as)), encoding="mac_roman") == ["it’s café"]


@pytest.mark.parametrize(
    ("words", "count", "encoding"),
    [
        ("Is this naïve?", 1, "cp1252"),
        ("a café", 1, "cp1252"),
        ("10 µm × 3", 1, "cp1252"),
        ("a café", 1, "utf-8"),
        ("Proč je nebe modré?", 1, "cp1250"),
        ("Почему небо голубое?", 50, "cp1251"),
    ],
)
@pytest.mark.parametrize("name", ["p.txt", "p.json"])
def test_accents_far_into_a_large_file_are_read(save, words, count, encoding, name):
    rows = ["Tell me what the weather will be like in the morning." * 20] * 1200 + [words] * count
    saved = "\n".join(rows) if name == "p.txt" else json.dumps(rows, ensure_ascii=False)
    assert texts(save(name, saved.encode(encoding)))[-count - 1 :] == rows[-count - 1 :]


def test_control_characters_do_not_make_text_binary(save):
    assert texts(save("p.txt", "a \x1b[1mb\x1b[0m\n")) == ["a \x1b[1mb\x1b[0m"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", "", "holds no rows"),
        ("p.csv", "prompt,id\n", "holds no rows"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b', "row 3: it is not valid JSON"),
        ("p.jsonl", '{"prompt": a}\n{"prompt": "b"}', "row 1: it is not valid JSON"),
        ("p.jsonl", "{'prompt': 'a'}\n", "row 1: it is not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"question": "b"}', 'row 2: it has no "prompt"'),
        ("p.jsonl", '{"prompt": "a"}\n7', "row 2: it is 7"),
        ("p.jsonl", '{"prompt": "a"}\n' + "[" * 100_000, "row 2: .*more than 100 levels"),
        ("p.jsonl", '{"prompt": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "row 1: .*more than 100 levels"),
        ("p.json", "[" * 100_000, "more than 100 levels"),
        ("p.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: .*comma is missing"),
        ("p.json", '[\n{"prompt": "a"},\n', "ends before its closing"),
        ("p.csv", "prompt,id\na,1\nb, c,2\n", "row 3: it has 3 cells.*double quotes"),
        ("p.csv", 'prompt,id\na,1\n"b,2\nc,3\n', "row 3: a quoted cell is not closed"),
        ("p.csv", "prompt,Prompt\na,b\n", 'more than one column named "prompt"'),
        ("p.txt", "déjà vu\n".encode() + b"caf\xe9\n", "line 2: .*mixes encodings"),
        ("p.txt", "ab\n日本".encode()[:-1], "line 2: .*cut short"),
        ("p.txt", bytes(100), "is not text"),
        ("p.txt.gz", gzip.compress(b"hello\n" * 100, mtime=0)[:-10], "unfinished gzip"),
        ("p.parquet", "PAR1 oops", "not a readable Parquet file"),
        ("p.parquet", "version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
        ("p.xlsx", b"PK\x03\x04 oops", "not a readable Excel workbook"),
        ("p.xls", b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_damaged_file_is_refused_with_its_place(save, name, content, message):
    with pytest.raises(InputError, match=message):
        texts(save(name, content))


def test_bad_rows_are_counted_and_keep_their_text(save):
    path = save("p.jsonl", '{"prompt": "a"}\n{oops\n{"id": 3}\n{"prompt": "b"}\n')
    skipping = Reading(skip_bad_rows=True)
    assert read_prompts(path, skipping).summary() == (
        "p.jsonl: prompts; 2 of 4 rows used; skipped 1 (not valid JSON), 1 (missing column)"
    )
    stream = open_rows(path, skipping)
    assert [row.raw for row in stream] == [{"prompt": "a"}, "{oops", {"id": 3}, {"prompt": "b"}]


def test_a_wrong_path_is_explained(save, tmp_path):
    save("prompts.txt", "a")
    with pytest.raises(InputError, match=r"no such file\. Did you mean .*prompts\.txt"):
        texts(tmp_path / "promts.txt")
    with pytest.raises(InputError, match="is a folder"):
        texts(tmp_path)


@pytest.mark.parametrize("settings", [{"encoding": "klingon"}, {"encoding": "hex"}, {"winners": {"0": "C"}}])
def test_settings_are_checked_before_any_file(settings):
    with pytest.raises(InputError, match=f"--{next(iter(settings))} is"):
        validated(Comparisons, **settings)


@pytest.mark.parametrize(("name", "shape"), [("p.txt", "%s"), ("p.csv", "prompt\n%s"), ("p.json", '["%s"]')])
def test_a_row_past_the_size_limit_is_refused(save, monkeypatch, name, shape):
    for module in (text, json_files):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 500_000)
    assert texts(save(name, shape % ("a" * 400_000))) == ["a" * 400_000]
    with pytest.raises(InputError, match="at most 500,000 characters"):
        texts(save(name, shape % ("a" * 600_000)))


@pytest.mark.parametrize("name", ["p.csv", "p.tsv", "p.jsonl", "p.json", "p.xlsx", "p.parquet", "in memory"])
@pytest.mark.parametrize(
    ("limit", "row", "message"),
    [
        ("MAX_COLUMNS", {f"c{number}": "a" for number in range(60)}, "more than 50 (columns|cells)"),
        ("MAX_ROW_CHARACTERS", {"x": "a\n" * 15, "y": "b\n" * 15}, "at most 50 characters"),
    ],
    ids=["columns", "characters"],
)
def test_a_limit_holds_in_every_format(tmp_path, monkeypatch, name, limit, row, message):
    for module in (limits, delimited, tables, nested):
        monkeypatch.setattr(module, limit, 50, raising=False)
    row, path = {"prompt": "p", **row}, tmp_path / name
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="," if name == "p.csv" else "\t").writerows([row, row.values()])
    elif name == "p.xlsx":
        workbook(path, data=[list(row), list(row.values())])
    elif name == "p.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    else:
        path.write_text(json.dumps(row if name == "p.jsonl" else [row]), encoding="utf-8")
    with pytest.raises(InputError, match=message):
        texts([row] if name == "in memory" else path)


def test_the_header_search_stops_at_the_limit_on_columns(save):
    file = text.open_text(save("p.csv", "a," * 100_000), None)
    assert len(delimited.header_under(file, ",", {}).cells) == limits.MAX_COLUMNS + 1


def test_a_list_past_its_limit_is_refused():
    with pytest.raises(InputError, match="the most is 256"):
        read_comparisons([{"prompt": "p", "ranked": list(map(str, range(257)))}], PLAIN)


@pytest.mark.parametrize("chunk", [1, 2, 7, 33])
def test_an_array_reads_the_same_wherever_it_is_cut_into_chunks(save, monkeypatch, chunk):
    rows = [{"prompt": f'é "{i}" ], \\ 😀', "n": [10**i, -1.5e-7, True, None]} for i in range(12)]
    monkeypatch.setattr(json_files, "_CHUNK", chunk)
    path = save("p.json", "// a comment\n" + json.dumps(rows, indent=1))
    assert [row.raw for row in open_rows(path, PLAIN)] == rows


@pytest.mark.parametrize("name", ["p.jsonl", "p.json", "p.csv"])
def test_streaming_holds_no_more_for_a_longer_file(save, name):
    def peak(count):
        row = '{"prompt": "%s"}' % ("a" * 1000)
        shapes = {"p.jsonl": f"{row}\n" * count, "p.json": f"[{','.join([row] * count)}]"}
        path = save(name, shapes.get(name, "prompt\n" + f"{'a' * 1000}\n" * count))
        tracemalloc.start()
        try:
            assert sum(1 for _ in open_rows(path, PLAIN)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3000) < 1.2 * peak(1500)


def test_a_generator_is_read_once_and_only_as_far_as_needed():
    stream = open_rows((f"prompt {number}" for number in itertools.count()), PLAIN)
    assert [row.raw for row in itertools.islice(stream, 1500)] == [f"prompt {n}" for n in range(1500)]


def test_the_sheet_with_data_is_found_or_named(tmp_path):
    notes, data = [["Instructions"], ["Pick one"]], [[], [None, "Prompt", "Reply"], [None, 42, "007"]]
    [reply] = read_replies(workbook(tmp_path / "one.xlsx", notes=notes, data=data), PLAIN).records
    assert (reply.prompt.content, reply.completion, reply.prompt.place) == ("42", "007", "one.xlsx, row 3")
    path = workbook(tmp_path / "two.xlsx", train=[["prompt"], ["a"]], test=[["prompt"], ["b"]])
    with pytest.raises(InputError, match=r"Name one: .*two\.xlsx#train"):
        texts(path)
    assert texts(f"{path}#test") == ["b"]
    with pytest.raises(InputError, match='no sheet "dev"'):
        texts(f"{path}#dev")


def test_archives_that_are_too_large_or_no_workbook_are_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "p.zip", "w") as archive:
        archive.writestr("p.txt", "a")
    with pytest.raises(InputError, match="Unpack it"):
        texts(tmp_path / "p.zip")
    monkeypatch.setattr(binary, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to more than 1,000 bytes"):
        texts(workbook(tmp_path / "p.xlsx", data=[["prompt"], ["a"]]))


def test_tables_in_memory_give_their_rows_and_not_their_columns():
    columns = {"prompt": ["a", "b"], "id": [1, 2]}
    pandas = pytest.importorskip("pandas")
    for table in (columns, pyarrow.table(columns), pandas.DataFrame(columns)):
        assert texts(table) == ["a", "b"]


def test_hugging_face_datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    train, test = (datasets.Dataset.from_dict({"prompt": [word]}) for word in "ab")
    splits = datasets.DatasetDict(train=train, test=test)
    splits.save_to_disk(tmp_path / "saved")
    monkeypatch.setattr(datasets, "load_dataset", {"someone/prompts": splits}.__getitem__)
    for source in (
        train.with_format("numpy"),
        train.to_iterable_dataset(),
        splits,
        tmp_path / "saved",
        "someone/prompts",
    ):
        assert texts(source) == ["a"]
    assert texts(f"{tmp_path}/saved#test") == texts("someone/prompts#test") == ["b"]
    with pytest.raises(InputError, match='no split "dev"'):
        texts("someone/prompts#dev")
    with pytest.raises(InputError, match=r"is not a file\. If it is a dataset on the hub"):
        texts("someone/else")


@pytest.fixture
def hub(monkeypatch):
    """A dataset with two configurations and two revisions. Each row says where it came from."""
    datasets = pytest.importorskip("datasets")

    def load_dataset(name, config=None, revision="main"):
        if name != "someone/sums" or config not in ("easy", "hard") or revision not in ("main", "refs/pr/2"):
            raise ValueError("Config name is missing.\nPlease pick one among: ['easy', 'hard']")
        rows = {split: {"prompt": [f"{revision} {config} {split}"]} for split in ("train", "test")}
        return datasets.DatasetDict({split: datasets.Dataset.from_dict(rows[split]) for split in rows})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)


def test_a_hub_dataset_takes_a_revision_a_configuration_and_a_split(hub):
    assert texts("someone/sums#hard") == ["main hard train"]
    assert texts("someone/sums#easy#test") == ["main easy test"]
    for name in ("someone/sums@refs/pr/2#easy", "someone/sums#easy@refs/pr/2"):
        assert texts(name) == ["refs/pr/2 easy train"]
    with pytest.raises(InputError, match=r"'easy', 'hard'.*#CONFIG"):
        texts("someone/sums")


def test_a_copy_of_a_hub_dataset_has_its_configurations(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "sums").mkdir()
    card = "---\nconfigs:\n"
    for name in ("easy", "hard"):
        (folder / f"{name}.jsonl").write_text(json.dumps({"prompt": name}), encoding="utf-8")
        card += f"- config_name: {name}\n  data_files: {name}.jsonl\n"
    (folder / "README.md").write_text(card + "---\n", encoding="utf-8")
    assert texts(f"{folder}#hard") == ["hard"]


@pytest.mark.parametrize("high", ["1,250.5", "1.250,5", "1 250,5", "1\u202f250", "1'250.5"])
def test_scores_with_their_thousands_marked(save, high):
    path = save("s.csv", f"prompt;response;score\np;y;1249\np;x;{high}\np;z;1251\n")
    assert [pair.chosen + pair.rejected for pair in read_comparisons(path, PLAIN).records] == [
        "zx",
        "zy",
        "xy",
    ]


def test_a_score_that_is_missing_is_told_from_one_that_is_no_number(save):
    path = save("s.csv", "prompt,response,score\np,x,2\np,y,n/a\np,z,#DIV/0!\n")
    with pytest.raises(InputError, match=r"1 \(no score\), 1 \(the score is not a number\)"):
        read_comparisons(path, PLAIN)


def test_a_label_file_survives_pandas_and_an_editor():
    labels = [{"by": "Ann", "kind": "Person", "answer": "B "}]
    row = {"format": 1.0, "pair_id": "p1", "prompt": "p", "reply_a": "x", "reply_b": "y", "labels": labels}
    assert [pair.chosen for pair in read_comparisons([row], PLAIN).records] == ["y"]


@pytest.mark.parametrize(
    ("line", "shown"), [("lr =\xa01", r"\\xa0"), ("out = “a”", r"\\u201c"), ("a = [", r"\[")]
)
def test_a_bad_line_of_toml_is_shown_with_what_is_hard_to_see(save, line, shown):
    with pytest.raises(InputError, match=f"Fix the line '.*{shown}"):
        read_toml(save("c.toml", f"seed = 1\n{line}\n"), "--config")
