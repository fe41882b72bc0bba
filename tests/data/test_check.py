import json
import subprocess
import sys

import pytest
import tiny

from kleash.cli import main
from kleash.errors import InputError
from kleash.stages.check import check

TABLE = """Prompt,Reply A,Reply B,Winner,Rater
p,long one,no,A,ann
p,no,long one,B,bob
p,long one,no,B,cy
q,caf\u0065\u0301,y,tie,ann
q,x,x,A,ann
q,x,y,,ann
"""


@pytest.fixture
def table(tmp_path):
    (tmp_path / "votes.csv").write_text(TABLE, encoding="utf-8")
    return tmp_path / "votes.csv"


def test_json_accounts_for_every_row(table):
    found = json.loads(str(check(table, json=True)))
    assert (found["kind"], found["rows"], found["used"]) == ("pairs", 6, 4)
    assert found["skipped"] == {"identical replies": 1, "not labelled": 1}
    assert (found["prompts"], found["duplicates"], found["contradictions"], found["ties"]) == (2, 1, 1, 1)
    assert found["longer_wins"] == pytest.approx(2 / 3)
    assert found["characters"]["rejected"] == {"shortest": 1, "median": 2, "p95": 8, "longest": 8}
    assert found["odd_text"] == {"accents as separate characters": 1}


def test_the_text_says_what_was_recognised_and_where_rows_were_skipped(table):
    lines = [" ".join(line.split()) for line in str(check(table)).splitlines()]
    assert "columns prompt=Prompt, reply_a=Reply A, reply_b=Reply B, winner=Winner" in lines
    assert 'other columns "Rater"' in lines
    assert "skipped 1 (identical replies), the first at votes.csv, row 6" in lines


def test_data_cannot_steer_the_terminal():
    assert "\x1b" not in str(check([{"prompt": "\x1b[2J", "\x1b[31m": 1}]))


def test_the_export_is_in_trl_layout_and_reads_back(table, tmp_path):
    first, second = tmp_path / "first.jsonl", tmp_path / "second.jsonl"
    check(table, export=first)
    rows = [json.loads(line) for line in first.read_bytes().splitlines()]
    assert rows[1] == {"prompt": "p", "chosen": "long one", "rejected": "no"}
    assert rows[3]["probability"] == 0.5
    check(first, export=second)
    assert second.read_bytes() == first.read_bytes()
    with pytest.raises(InputError, match="would overwrite"):
        check(first, export=first)


def test_an_export_may_go_under_the_home_folder(table, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert check(table, export="~/out.jsonl").export == tmp_path / "out.jsonl"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.jsonl", "votes.csv"]


def test_a_bad_row_leaves_no_export(tmp_path):
    with pytest.raises(InputError, match="row 2"):
        check(["fine", ""], export=tmp_path / "out.jsonl")
    assert not list(tmp_path.iterdir())


def test_options_for_a_model_need_one():
    with pytest.raises(InputError, match="Pass --policy"):
        check(["a"], prompt_format="chat")


def test_a_file_alone_is_checked_without_torch(table):
    script = (
        "import sys; from kleash.stages.check import check; check(sys.argv[1]); "
        "print([name for name in ('torch', 'transformers', 'datasets', 'pyarrow') if name in sys.modules])"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, table], capture_output=True, text=True).stdout == "[]\n"
    )


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    tokenizer = tiny.text_tokenizer(tiny.CHAT_TEMPLATE)
    return tiny.save(tiny.language_model("llama", tokenizer), tmp_path_factory.mktemp("policy"))


def test_only_the_assistant_and_its_terminator_are_shown_as_trained(policy):
    chat = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)
    ]
    long = [chat[0], {"role": "assistant", "content": "x" * 200}]
    result = check([chat, long], policy=policy)
    [sequence] = result.tokens["first"]
    assert [text for trained, text in sequence["spans"] if trained] == ["b<|end|>", "d<|end|>"]
    assert (len(sequence["trained"]), result.tokens["over_context"]) == (4, 1)
    assert "'d<|end|>'" in str(result)
    assert json.loads(str(check([chat], policy=policy, json=True)))["tokens"]["first"] == [sequence]


def test_equivalent_layouts_give_equal_ids(policy):
    user = {"role": "user", "content": "say"}
    sides = {"chosen": "ab", "rejected": "ab cd"}
    rows = [
        {"prompt": "say", **sides},
        {name: f"\n\nHuman: say\n\nAssistant: {text}" for name, text in sides.items()},
        {
            "prompt": "say",
            **{name: [user, {"role": "assistant", "content": text}] for name, text in sides.items()},
        },
    ]
    plain, *others = (check([row], policy=policy).tokens["first"] for row in rows)
    assert others == [plain, plain]


def test_the_prompt_format_changes_the_tokens(policy):
    [sequence] = check(["say"], policy=policy, prompt_format="raw").tokens["first"]
    assert sequence["spans"] == [[False, "say"]]


def test_the_command_line_names_the_flag_that_settles_a_label(tmp_path, capsys):
    (tmp_path / "votes.csv").write_text("topic,reply_a,reply_b,label\np,x,y,1\n", encoding="utf-8")
    arguments = ["check", str(tmp_path / "votes.csv"), "--json", "--columns", "prompt=topic"]
    assert main(arguments) == 2
    assert "--winners 0=A 1=B" in capsys.readouterr().err
    assert main([*arguments, "--winners", "0=A", "1=B"]) == 0
    assert json.loads(capsys.readouterr().out)["example"] == {"prompt": "p", "chosen": "y", "rejected": "x"}


def test_a_string_is_shown_as_a_turn_where_training_would_make_it_one(tmp_path):
    base = tiny.save(tiny.language_model("llama", tiny.text_tokenizer()), tmp_path)
    plain = {"prompt": "say", "completion": " ab"}
    chat = {"prompt": [{"role": "user", "content": "say"}], "completion": "ab"}
    alone, mixed = (
        check(rows, policy=base).tokens["first"][0]["spans"][0] for rows in ([plain], [plain, chat])
    )
    assert (alone, mixed) == ([False, "say"], [False, "\n\nHuman: say\n\nAssistant:"])
