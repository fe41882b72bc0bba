"""Well-known datasets and tools' files, which need no flags, and the paths and selections behind them."""

import json

import pytest

from kleash.data.reader import read_comparisons, read_prompts, read_replies
from kleash.errors import InputError
from kleash.settings.reading import Comparisons
from kleash.settings.recipe_paths import anchored
from kleash.settings.supervised import SFTSettings
from kleash.stages.check import check

PLAIN = Comparisons()


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def parts(text):
    return [{"type": "text", "value": text}]


def jsonl(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def pairs(source, **settings):
    records = read_comparisons(source, Comparisons(**settings)).records
    return [(pair.prompt.text, pair.chosen, pair.rejected, pair.probability) for pair in records]


def replies(source, **settings):
    records = read_replies(source, Comparisons(**settings)).records
    return [(reply.prompt.text, reply.text) for reply in records]


CHAT = [user("p"), assistant("x")]
PAIRS = {
    "summaries of a post": {
        "info": {"post": "p", "article": None},
        "summaries": [{"text": "y"}, {"text": "x"}],
        "choice": 1,
    },
    "summaries of an article": {
        "info": {"post": None, "article": "p"},
        "summaries": [{"text": "x"}, {"text": "y"}],
        "choice": 0,
    },
    "WebGPT": {"question": {"full_text": "p"}, "answer_0": "y", "answer_1": "x", "score_0": -1, "score_1": 1},
    "HelpSteer2": {"prompt": "p", "response_1": "y", "response_2": "x", "preference_strength": 1},
    "HelpSteer3": {"context": [user("p")], "response1": "x", "response2": "y", "overall_preference": -2},
    "ms-swift messages": {"messages": CHAT, "rejected_response": "y"},
    "ms-swift listed": {"messages": CHAT, "rejected_response": ["y"]},
    "ms-swift rejected_messages": {"messages": CHAT, "rejected_messages": [user("p"), assistant("y")]},
    "ms-swift query": {"query": "p", "response": "x", "rejected_response": "y"},
    "parts with a value": {
        "chosen_messages": [user(parts("p")), assistant(parts("x"))],
        "rejected_messages": [user(parts("p")), assistant(parts("y"))],
    },
    "RewardBench 2": {"prompt": "p", "chosen": ["x"], "rejected": ["y"]},
    "good and bad": {"question": "p", "bad_answer": "y", "good_answer": "x"},
    "y_w and y_l": {"prompt": "p", "y_w": "x", "y_l": "y"},
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_known_layout_of_pairs(name):
    assert pairs([PAIRS[name]]) == [("p", "x", "y", 1)]
    assert replies([PAIRS[name]]) == [("p", "x")]
    assert [prompt.text for prompt in read_prompts([PAIRS[name]], PLAIN).records] == ["p"]


@pytest.mark.parametrize(
    "row",
    [
        {"id": "1", "data": ["p", "x"]},
        {"contents": [{"role": r, "parts": [{"text": t}]} for r, t in [("user", "p"), ("model", "x")]]},
        {"request": {"messages": [user("p")]}, "response": {"choices": [{"message": assistant("x")}]}},
        {"arguments": {"gen_args_0": {"arg_0": "p"}}, "resps": [["x"]]},
        {"uid": "a", "model": "m", "messages": [user("p"), assistant({"answer": "x"})]},
    ],
    ids=["UltraChat", "Gemini", "API log", "lm-evaluation-harness", "Arena-Hard 2"],
)
def test_a_known_layout_of_replies(row):
    assert replies([row]) == [("p", "x")]


def test_rated_replies_are_compared_by_their_main_rating():
    axes = dict.fromkeys(["correctness", "coherence", "complexity", "verbosity"], 2)
    rated = [("y", 1), ("x", 4)]
    helpsteer = [{"prompt": "p", "response": text, "helpfulness": n, **axes} for text, n in rated]
    summaries = [{"info": {"post": "p"}, "summary": {"text": t, "axes": {"overall": n}}} for t, n in rated]
    assert pairs(helpsteer) == pairs(summaries) == [("p", "x", "y", 1)]


def test_a_signed_scale_has_ties_and_is_never_guessed():
    rows = [{**PAIRS["HelpSteer3"], "overall_preference": n} for n in (-3, 0, 1)]
    assert [pair[1:] for pair in pairs(rows)] == [("x", "y", 1), ("x", "y", 0.5), ("y", "x", 1)]
    unknown = [{"prompt": "p", "reply_a": "x", "reply_b": "y", "label": n} for n in (-2, 2)]
    with pytest.raises(InputError, match="--winners -2=A"):
        pairs(unknown)
    assert [pair[1] for pair in pairs(unknown, winners={-2: "B", 2: "A"})] == ["y", "x"]


def test_a_column_called_rejected_may_be_a_decision():
    row = {"prompt": "p", "response": "x", "rejected": "no"}
    assert check([row]).kind == "replies"


def test_paths_reach_into_objects_lists_and_json_in_a_cell():
    row = {"task": '{"Ask": "p"}', "tries": [{"said": "y", "votes": 1}, {"said": "x", "votes": 5}]}
    listed = {"prompt": "task.ask", "replies": "tries.*.said", "scores": "tries.*.votes"}
    indexed = {"prompt": "task.ask", "chosen": "tries[-1].said", "rejected": "tries.0.said"}
    assert pairs([row], columns=listed) == pairs([row], columns=indexed) == [("p", "x", "y", 1)]
    with pytest.raises(InputError, match=r'no column "tries\.2\.said"'):
        pairs([row], columns={**indexed, "chosen": "tries.2.said"})


def test_a_flattened_table_reads_like_the_nested_rows(tmp_path):
    (tmp_path / "t.csv").write_text("info.post,summaries.0.text,summaries.1.text,choice\np,y,x,1\n")
    assert pairs(tmp_path / "t.csv") == [("p", "x", "y", 1)]


def test_rows_are_selected_by_their_columns(tmp_path):
    cells = [("a", "en", 1), ("b", "fr", 1), ("c", "en", 2), ("d", "de", 1)]
    path = jsonl(
        tmp_path / "p.jsonl", *({"prompt": p, "lang": lang, "meta": {"n": n}} for p, lang, n in cells)
    )

    def selected(suffix):
        return [(one.text, one.place[-1]) for one in read_prompts(f"{path}{suffix}", PLAIN).records]

    assert selected("#lang=en") == [("a", "1"), ("c", "3")]
    assert selected("#lang=en#lang=de#meta.n=1") == [("a", "1"), ("d", "4")]
    with pytest.raises(InputError, match='Its values are "en", "fr", "de"'):
        selected("#lang=es")
    with pytest.raises(InputError, match="would overwrite"):
        check(f"{path}#lang=en", export=path)


@pytest.mark.parametrize("column", ["model", "generator", "model_id"])
def test_several_models_replies_are_not_pooled_in_silence(tmp_path, column):
    path = jsonl(tmp_path / "r.jsonl", *({"prompt": "p", "output": m * 2, column: m} for m in "ab"))
    said = read_replies(path, PLAIN).summary()
    assert f'2 models are pooled ("a", "b"); to read one, put "#{column}=a"' in said
    one = read_replies(f"{path}#{column}=b", PLAIN)
    assert [reply.text for reply in one.records] == ["bb"]
    assert "pooled" not in one.summary()


@pytest.mark.parametrize("turn", [str, lambda text: {"content": text}], ids=["MT-Bench", "Arena-Hard"])
def test_benchmark_answers_are_joined_with_their_questions(tmp_path, turn):
    answers = [{"question_id": n, "choices": [{"turns": [turn(f"a{n}"), turn("more")]}]} for n in (2, 1)]
    path = jsonl(tmp_path / "model_answer" / "m.jsonl", *answers)
    with pytest.raises(InputError, match=r"without their questions.*question\.jsonl"):
        replies(path)
    assert replies(path, columns={"prompt": "question_id"}) == [("2", "a2"), ("1", "a1")]
    questions = [{"question_id": n, "turns": [turn(f"q{n}"), turn("and?")]} for n in (1, 2)]
    asked = jsonl(tmp_path / "question.jsonl", *questions)
    assert replies(path) == [("q2", "a2"), ("q1", "a1")]
    assert [prompt.text for prompt in read_prompts(asked, PLAIN).records] == ["q1", "q2"]


def test_verl_rows_are_prompts_that_keep_their_columns(tmp_path):
    import pyarrow.parquet

    columns = {
        "data_source": "sums",
        "reward_model": {"style": "rule", "ground_truth": "7"},
        "extra_info": {"index": 0, "question": "3+4", "answer": None},
    }
    table = pyarrow.Table.from_pylist([{"prompt": [user("3+4")], **columns}])
    pyarrow.parquet.write_table(table, tmp_path / "train.parquet")
    [prompt] = read_prompts(tmp_path / "train.parquet", PLAIN).records
    assert (prompt.content, prompt.columns) == ((user("3+4"),), columns)
    assert check(tmp_path / "train.parquet").kind == "prompts"


def message(id_, parent, role, text, rank=None, **more):
    return {"message_id": id_, "parent_id": parent, "role": role, "text": text, "rank": rank, **more}


TREE = [
    message("d", "b", "prompter", "q"),
    message("a", None, "prompter", "p"),
    message("c", "a", "assistant", "y", 1),
    message("b", "a", "assistant", "x", 0),
    message("e", "d", "assistant", "u", 0),
    message("f", "d", "assistant", "v", 1),
    message("g", "a", "assistant", "spam", 2, deleted=True),
]


def nested(node):
    return {**node, "replies": [nested(one) for one in TREE if one["parent_id"] == node["message_id"]]}


@pytest.mark.parametrize("rows", [TREE, [{"message_tree_id": "a", "prompt": nested(TREE[1])}]])
def test_a_tree_of_messages_gives_its_ranked_replies_and_only_its_first_prompt(rows):
    later = "user: p\n\nassistant: x\n\nuser: q"
    assert sorted(pairs(rows)) == [("p", "x", "y", 1), (later, "u", "v", 1)]
    assert sorted(replies(rows)) == [("p", "x"), (later, "u")]
    assert [prompt.text for prompt in read_prompts(rows, PLAIN).records] == ["p"]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (message("b", "a", "helper", "x"), 'the role "helper"'),
        (message("b", "a", "assistant", "x", "best"), '"rank" is "best"'),
        (message("a", "a", "assistant", "x"), "an earlier row has its id"),
    ],
)
def test_a_bad_message_is_named_and_is_never_a_prompt(row, problem):
    with pytest.raises(InputError, match=f"[Rr]ow 2: .*{problem}"):
        read_prompts([TREE[1], row], PLAIN)


def test_messages_are_joined_by_their_conversation_in_the_order_of_their_turns():
    cells = [(1, 2, "bot", "x"), (2, 1, "user", "q"), (1, 1, "user", "p"), (2, 2, "bot", "y")]
    rows = [dict(zip(("conv_id", "turn", "speaker", "text"), row, strict=True)) for row in cells]
    read = read_replies(rows, PLAIN)
    assert replies(rows) == [("p", "x"), ("q", "y")]
    assert (read.rows, read.used) == (4, 4)


def test_what_joins_or_orders_messages_is_not_guessed():
    rows = [{**turn, "ticket": 7, "time": "01/02/2024"} for turn in CHAT]
    with pytest.raises(InputError, match="--columns conversation_id=NAME"):
        replies(rows)
    read = read_replies(rows, Comparisons(columns={"conversation_id": "ticket"}))
    assert [reply.text for reply in read.records] == ["x"]
    assert 'in the file\'s order where "time" is not' in read.summary()


def test_a_recipe_keeps_all_that_follows_the_name_of_its_data(tmp_path):
    path = jsonl(tmp_path / "p.jsonl", "p")
    given = {"data": "p.jsonl#lang=en#n=1", "eval_data": "someone/sums#easy#test"}
    assert anchored(given, SFTSettings, tmp_path) == {**given, "data": f"{path}#lang=en#n=1"}
