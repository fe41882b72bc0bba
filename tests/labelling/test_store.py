import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from labelling.pair_files import answers, make_file, make_pair, person

import kleash
from kleash import InputError, KleashError
from kleash.data.labels import Label
from kleash.data.layouts.labelled import pair_row
from kleash.data.reader import read_comparisons
from kleash.data.records import Prompt
from kleash.labelling.store import LabelFile, labellers
from kleash.settings.reading import Reading

CHAT = ({"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi\u2028there"})
TOOL = {"type": "function", "function": {"name": "look", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}


def test_a_pair_comes_back_whole_even_if_its_columns_have_the_file_s_own_names(tmp_path):
    columns = {"labels": [1], "Reply A": "x", "format": "essay", "chosen": "y", "rejected": "z", "id": 7}
    pair = make_pair(
        0,
        Label.from_judge("j", 0.25),
        prompt=Prompt(CHAT, (TOOL,), columns),
        reply_a=({"role": "assistant", "content": "", "tool_calls": [CALL]},),
        reply_b='[{"role": "user", "content": "text that looks like a chat"}]',
        details={"spread": 0.5},
    )
    file = make_file(tmp_path, [pair])

    assert LabelFile(file.path).pairs() == [pair]
    for source in (file.path, [pair_row(pair)]):
        (read,) = read_comparisons(source, Reading()).records
        assert (read.prompt, read.chosen, read.probability) == (pair.prompt, pair.reply_b, 0.75)


def test_adding_again_keeps_the_labels_and_a_new_label_replaces_only_its_labeller_s(tmp_path):
    file = make_file(tmp_path, 2)
    file.record([("pair-0", person("x", "a")), ("pair-0", Label.from_judge("x", None))])
    assert file.add(map(make_pair, range(3))) == 1
    file.record([("pair-0", Label.from_judge("x", 0.0))])

    assert file.pairs()[0].labels == (person("x", "a"), Label("x", "model", "b"))
    assert labellers(file.pairs()) == {("person", "x"): 1, ("model", "x"): 1}


def test_writers_that_share_nothing_but_the_file_lose_nothing(tmp_path):
    path = make_file(tmp_path, 8).path

    def work(name):
        own = LabelFile(path)
        for number in range(8):
            own.record([(f"pair-{number}", person(name, "a"))])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, "xyz"))
    assert answers(LabelFile(path)) == [dict.fromkeys("xyz", "a")] * 8


def test_a_write_that_fails_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    file = make_file(tmp_path, 2)
    before = file.path.read_bytes()

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(KleashError, match="could not be written"):
        file.record([("pair-0", person("x", "a"))])
    assert file.path.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "row 2 has format 2"),
        ({"pair_id": "pair-0"}, "row 2: an earlier row has the pair_id"),
        ({"labels": [{"by": "x", "answer": "a"}]}, "row 2.*person or model"),
        ({"format": None}, "row 2: it lacks"),
    ],
)
def test_a_file_that_cannot_be_understood_is_not_written_to(tmp_path, change, message):
    file = make_file(tmp_path, 1)
    content = file.path.read_text() + json.dumps({**pair_row(make_pair(1)), **change})
    file.path.write_text(content)
    with pytest.raises(InputError, match=message):
        file.add([make_pair(2)])
    assert file.path.read_text() == content


def test_check_counts_every_vote_and_keeps_people_and_models_apart(tmp_path):
    votes = [
        (person("x", "a"), person("y", "a"), person("z", "b"), Label.from_judge("j", 0.9)),
        (person("x", "b"), person("y", "b"), Label.from_judge("j", 1.0)),
        (person("x", "both-bad"), person("y", "a")),
        (person("x", "skip"),),
        (Label.from_judge("j", float("nan")),),
        (),
    ]
    file = make_file(tmp_path, [make_pair(number, *labels) for number, labels in enumerate(votes)])
    result = kleash.check(file.path)

    assert (result.used, result.records, result.ties, result.labels["waiting"]) == (3, 9, 1, 2)
    assert result.skipped == {"skipped by its labeller": 1, "the judge failed": 1, "not labelled": 1}
    among_people, with_model = result.labels["agreement"]
    assert (among_people["model"], among_people["pairs"]) == (None, 2)
    assert among_people["share"] == pytest.approx((1 / 3 + 1) / 2)
    assert (with_model["model"], with_model["share"]) == ("j", pytest.approx((2 / 3 + 0) / 2))
    assert "x: 2 with a winner, 1 both bad, 1 skipped" in str(result)


def test_a_file_with_no_labels_yet_can_be_checked_but_not_trained_on(tmp_path):
    file = make_file(tmp_path, 3)
    found = json.loads(str(kleash.check(file.path, json=True)))

    assert (found["kind"], found["used"], found["skipped"]) == ("pairs", 0, {"not labelled": 3})
    assert "3 of 3 pairs" in str(kleash.check(file.path))
    with pytest.raises(InputError, match="Label its pairs with kleash label"):
        read_comparisons(file.path, Reading())
