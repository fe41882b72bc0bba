"""A worked example of each layout."""

import json

import pytest

from kleash.data.reader import read_comparisons, read_prompts, read_replies
from kleash.data.records import Comparison, Prompt, Reply
from kleash.data.stream import open_rows
from kleash.errors import InputError
from kleash.settings.reading import Comparisons, Reading

PLAIN = Reading()


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def pairs(*rows, **settings):
    return read_comparisons(list(rows), Comparisons(**settings)).records


def outcomes(*rows, **settings):
    return [(pair.chosen, pair.rejected, pair.probability) for pair in pairs(*rows, **settings)]


def labelled(*labels, sides=("reply_a", "reply_b"), column="label"):
    return [{"prompt": "p", sides[0]: "x", sides[1]: "y", column: label} for label in labels]


X_WINS, Y_WINS, TIE = ("x", "y", 1), ("y", "x", 1), ("x", "y", 0.5)


def test_prompts_keep_their_other_columns_with_their_types():
    row = {"Question": "2+2?", "Answer": 4, "tests": ["a"], "label": 0}
    [prompt] = read_prompts([row], PLAIN, name="sums").records
    assert prompt == Prompt("2+2?", columns={"Answer": 4, "tests": ["a"], "label": 0})
    assert prompt.place == "sums, row 1"


def test_strings_and_chats_mix_as_prompts():
    records = read_prompts(["hi", [user("yo")]], PLAIN).records
    assert [prompt.content for prompt in records] == ["hi", (user("yo"),)]


def test_a_conversation_is_a_prompt_up_to_its_last_reply():
    chat = [user("a"), assistant("b"), user("c")]
    records = read_prompts([chat, [*chat, assistant("d")]], PLAIN).records
    assert [prompt.plain for prompt in records] == [chat, chat]


def test_prompts_are_taken_from_pairs_whatever_their_labels():
    assert [prompt.content for prompt in read_prompts(labelled(0, "?!"), PLAIN).records] == ["p", "p"]


@pytest.mark.parametrize("empty", ["", "  ", None, [], [user("")]])
def test_an_empty_prompt_names_its_row(empty):
    rows = [{"prompt": "fine"}, {"prompt": empty}]
    with pytest.raises(InputError, match=r"data, row 2: the prompt is empty.*--skip-bad-rows"):
        read_prompts(rows, PLAIN)
    assert read_prompts(rows, Reading(skip_bad_rows=True)).skipped == {"empty prompt": 1}


def test_alpaca_joins_input_and_puts_system_and_history_first():
    row = {"instruction": "Sum", "input": "1 2", "output": "3", "system": "Be brief", "history": [["a", "b"]]}
    turns = ({"role": "system", "content": "Be brief"}, user("a"), assistant("b"), user("Sum\n1 2"))
    assert read_replies([row], PLAIN).records == (Reply(Prompt(turns), "3", whole_conversation=True),)


def test_self_instruct_gives_a_reply_for_each_instance():
    row = {
        "instruction": "Double",
        "instances": [{"input": "1", "output": "2"}, {"input": "2", "output": "4"}],
    }
    read = read_replies([row], PLAIN)
    assert [(one.prompt.content, one.completion) for one in read.records] == [
        ("Double\n1", "2"),
        ("Double\n2", "4"),
    ]
    assert (read.rows, read.used) == (1, 1)


def test_sharegpt_and_openai_tool_calls_are_the_same_records():
    schema = {"name": "add", "parameters": {"type": "object"}}
    turns = [("human", "1+1"), ("function_call", '{"name": "add", "arguments": {"a": 1}}')]
    turns += [("observation", "2"), ("gpt", "Two")]
    sharegpt = {
        "conversations": [{"from": who, "value": said} for who, said in turns],
        "tools": json.dumps([schema]),
    }
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [user("1+1"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    openai = {"messages": [*messages, assistant("Two")], "tools": [{"type": "function", "function": schema}]}
    [reply] = read_replies([sharegpt], PLAIN).records
    assert (reply,) == read_replies([openai], PLAIN).records
    assert reply.prompt.messages[1]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    assert reply.prompt.tools == ({"type": "function", "function": schema},)
    assert reply.whole_conversation


def test_a_turn_of_weight_0_is_context_only():
    chat = [user("a"), {**assistant("b"), "weight": 0}, user("c"), {**assistant("d"), "weight": 1}]
    expected = Reply(Prompt((user("a"), assistant("b"), user("c"))), "d", whole_conversation=False)
    assert read_replies([{"messages": chat}], PLAIN).records == (expected,)


def test_text_parts_are_joined_and_an_image_is_refused():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert read_prompts([[user(parts)]], PLAIN).records[0].text == "ab"
    with pytest.raises(InputError, match=r"row 1: .*image"):
        read_prompts([[user([{"type": "image_url", "image_url": {}}])]], PLAIN)


def test_turns_after_the_last_reply_are_counted_as_cut():
    chat = [user("a"), assistant("b")]
    read = read_replies([chat, chat, chat, [*chat, user("thanks")], [user("alone")]], PLAIN)
    assert len(read.records) == 4
    assert read.summary().endswith(
        "4 of 5 rows used; skipped 1 (no reply); cut 1 (turns after the last reply)"
    )


def test_thumbs_choose_the_rows_to_train_on():
    rows = [
        {"prompt": "p", "completion": text, "label": up}
        for text, up in [("x", True), ("y", False), ("", True)]
    ]
    read = read_replies(rows, PLAIN)
    assert [reply.completion for reply in read.records] == ["x"]
    assert read.skipped == {"disliked": 1, "empty reply": 1}
    assert len(read_replies(rows, PLAIN, for_training=False).records) == 3
    assert len(read_replies(rows, Reading(columns={"liked": ""})).records) == 2
    with pytest.raises(InputError, match="suits sft"):
        read_comparisons(rows, PLAIN)


@pytest.mark.parametrize(
    ("chosen", "rejected", "expected"),
    [
        ("The sky is blue.", "The sky is black.", ("The sky is", " blue.", " black.")),
        ("say ab", "say ab cd", ("say", " ab", " ab cd")),
        ("ab", "ab cd", ("", "ab", "ab cd")),
        ("天空，是蓝的", "天空，是绿的", ("天空，", "是蓝的", "是绿的")),
    ],
)
def test_an_implicit_prompt_ends_between_words(chosen, rejected, expected):
    [pair] = pairs({"chosen": chosen, "rejected": rejected})
    assert (pair.prompt.content, pair.chosen, pair.rejected) == expected


@pytest.mark.parametrize("reply", ["ab cd", "ab\n\nAssistant: more", "ab\n\nHuman: and?\n\nAssistant: no"])
def test_a_transcript_is_split_on_turns_whatever_its_reply_holds(reply):
    start = "\n\nHuman: hi\n\nAssistant: hello\n\nHuman: go\n\nAssistant: "
    prompt = Prompt((user("hi"), assistant("hello"), user("go")))
    assert pairs({"chosen": start + "ab", "rejected": start + reply}) == (Comparison(prompt, "ab", reply),)


def test_a_prompt_under_an_unknown_name_is_not_lost():
    row = {"topic": "Cats", "chosen": "They purr.", "rejected": "They bark."}
    with pytest.raises(InputError, match=r'"topic", pass --columns prompt=NAME'):
        pairs(row)
    assert pairs(row, columns={"prompt": "Topic"}) == (
        Comparison(Prompt("Cats"), "They purr.", "They bark."),
    )


def test_pairs_with_no_prompt_are_counted():
    assert (
        "1 of the pairs have no prompt"
        in read_comparisons([{"chosen": "x", "rejected": "y"}], PLAIN).summary()
    )


def test_an_unreadable_conversation_is_not_called_a_prompt():
    with pytest.raises(InputError, match=r'row 1: .*the role "helper"'):
        read_replies([[user("p"), {"role": "helper", "content": "x"}]], PLAIN)


def test_unfit_pairs_are_counted_and_can_still_be_scored():
    rows = [{"prompt": "p", "chosen": a, "rejected": b} for a, b in [("x", "y"), ("x", "x"), ("x", " ")]]
    rows.append(
        {"prompt": "p", "chosen": [user("a"), assistant("x")], "rejected": [user("b"), assistant("y")]}
    )
    reasons = ["identical replies", "empty reply", "the sides share no prompt"]
    assert read_comparisons(rows, PLAIN).skipped == dict.fromkeys(reasons, 1)
    streamed = [(row.raw, len(row.records), row.skipped) for row in open_rows(rows, PLAIN)]
    assert streamed == list(zip(rows, [1, 1, 1, 0], [None, *reasons], strict=True))
    with pytest.raises(InputError, match=r"no usable pairs: skipped 1 \(identical replies\)"):
        pairs(rows[1])


def test_replies_from_pairs_are_the_winners_or_both_sides():
    rows = labelled("B", "tie", "")
    read = read_replies(rows, PLAIN)
    assert ([reply.completion for reply in read.records], read.skipped) == (
        ["y"],
        {"tie": 1, "not labelled": 1},
    )
    assert [one.completion for one in read_replies(rows, PLAIN, for_training=False).records] == list("yxxyxy")


@pytest.mark.parametrize(
    "labels",
    [
        ("A", " b ", "Tie"),
        ("model_a", "model_b", "tie (bothbad)"),
        ("Left", "right", "both bad"),
        ("Reply A", "Response B is better", "draw"),
        ("[[A>B]]", "B>A", "A=B"),
        (1, "2.0", "tie"),
        ("x", "y", "equal"),
    ],
)
def test_spellings_of_a_winner(labels):
    assert outcomes(*labelled(*labels)) == [X_WINS, Y_WINS, TIE]


@pytest.mark.parametrize("labels", [(0, 1), ("1", "1"), (True, False), (0, 1, 2), (0.2, 0.9), (1, 2, 4, 5)])
def test_numbers_that_may_be_a_position_or_a_win_are_not_guessed(labels):
    with pytest.raises(InputError, match=r"ambiguous.*--winners"):
        pairs(*labelled(*labels), skip_bad_rows=True)


def test_a_late_zero_is_still_ambiguous():
    with pytest.raises(InputError, match=r"row 1201: .*ambiguous"):
        pairs(*labelled(*[1, 2] * 600, 0), skip_bad_rows=True)


def test_winners_settles_numbers_and_adds_words():
    assert outcomes(*labelled(0, "1"), winners={0: "A", 1: "B"}) == [X_WINS, Y_WINS]
    assert outcomes(*labelled(0, True, 0.3), winners={"1": "A", "0": "B"}) == [
        Y_WINS,
        X_WINS,
        ("y", "x", 0.7),
    ]
    assert outcomes(*labelled("links", "B", "egal"), winners={"Links": "a", "egal": "skip"}) == [
        X_WINS,
        Y_WINS,
    ]


@pytest.mark.parametrize(
    ("sides", "column", "labels", "expected"),
    [
        (("output_1", "output_2"), "label", [1], [X_WINS]),
        (("response_0", "response_1"), "better_response_id", [0, 1], [X_WINS, Y_WINS]),
        (("human_ref_A", "human_ref_B"), "labels", [1, 0], [X_WINS, Y_WINS]),
        (("output_1", "output_2"), "preference", [1.5, 1.75, 0], [TIE, ("y", "x", 0.75), TIE]),
        (("reply_a", "reply_b"), "probability", [1, "0,25"], [X_WINS, ("y", "x", 0.75)]),
    ],
)
def test_layouts_that_define_their_numbers(sides, column, labels, expected):
    assert outcomes(*labelled(*labels, sides=sides, column=column)) == expected


def test_an_unknown_winner_names_its_row():
    with pytest.raises(InputError, match=r'row 2: "winner" is "C"; expected A, B or tie'):
        pairs(*labelled("A", "C", column="winner"))


def test_unlabelled_pairs_can_be_scored_but_not_trained_on():
    rows = [{"prompt": "p", "reply_a": "x", "reply_b": "y"}]
    [row] = open_rows(rows, PLAIN)
    assert (row.records[0].chosen, row.skipped) == ("x", "not labelled")
    with pytest.raises(InputError, match="Fill in a winner column"):
        pairs(*rows)


def test_arena_turns_after_the_first_belong_to_the_reply():
    row = {"prompt": '["a","c"]', "response_a": '["b",null]', "response_b": '["B","D \\ud83d"]'}
    [pair] = pairs({**row, "winner_model_a": "0", "winner_model_b": "1", "winner_tie": "0"})
    assert pair.prompt.content == "a"
    assert pair.chosen == (assistant("B"), user("c"), assistant("D \ufffd"))
    assert pair.rejected == (assistant("b"), user("c"), assistant(""))
    with pytest.raises(InputError, match="add up to 1"):
        pairs({**row, "winner_model_a": 1, "winner_model_b": 1, "winner_tie": 0})


def test_a_vote_on_the_first_turn_leaves_out_the_second():
    sides = {
        f"conversation_{side}": [user("p"), assistant(text), user("q"), assistant("z")]
        for side, text in ("ax", "by")
    }
    assert outcomes({**sides, "winner": "model_b", "turn": 1}) == [Y_WINS]


def test_label_studio_gives_a_pair_for_each_answer():
    def annotation(side, **more):
        return {"result": [{"type": "pairwise", "value": {"selected": side}}], **more}

    data = {"prompt": "p", "answer1": "x", "answer2": "y"}
    answers = [annotation("left"), annotation("right"), annotation("left", was_cancelled=True)]
    tasks = [
        {"data": data, "annotations": answers},
        {"data": data, "annotations": [], "predictions": answers},
    ]
    assert outcomes(*tasks) == [X_WINS, Y_WINS]
    assert read_comparisons(tasks, PLAIN).skipped == {"not labelled": 1}


@pytest.mark.parametrize(
    "row",
    [
        {"ranked": ["x", "y", "z"]},
        {"responses": ["y", "z", "x"], "scores": [2, -1, 2.5]},
        {"responses": ["y", "z", "x"], "ranks": [2, 3, 1]},
        {"responses": ["y", "z", "x"], "order": [2, 0, 1]},
        {"responses": ["y", "x", "z"], "ranking": [2, 1, 3]},
        {"answers": [{"answer": text, "rank": rank} for text, rank in zip("zxy", (3, 1, 2), strict=True)]},
        {"completions": [{"response": t, "overall_score": s} for t, s in zip("zxy", (1, 9, 5), strict=True)]},
        {"reply_1": "z", "reply_2": "x", "reply_3": "y", "score_1": "1", "score_2": "3", "score_3": "2"},
    ],
)
def test_a_judged_list_gives_every_pair_and_its_best_reply(row):
    rows = [{"prompt": "p", **row}]
    assert outcomes(*rows) == [("x", "y", 1), ("x", "z", 1), ("y", "z", 1)]
    assert [reply.completion for reply in read_replies(rows, PLAIN).records] == ["x"]
    assert [reply.completion for reply in read_replies(rows, PLAIN, for_training=False).records] == list(
        "xyz"
    )


def test_a_list_counts_what_it_leaves_out():
    read = read_comparisons([{"prompt": "p", "replies": ["x", "y", ""], "scores": [1, 1, 0]}], PLAIN)
    assert ([pair.probability for pair in read.records], read.cut) == ([0.5], {"empty reply": 1})


def test_the_order_of_a_list_is_not_guessed():
    row = {"prompt": "p", "responses": ["x", "y", "z"]}
    with pytest.raises(InputError, match="--columns ranked=responses"):
        pairs(row)
    assert outcomes(row, columns={"ranked": "responses"})[0] == X_WINS
    with pytest.raises(InputError, match=r"ambiguous.*ranks=ranking.*order=ranking"):
        pairs({**row, "ranking": [2, 3, 1]})
    assert outcomes({**row, "ranking": [2, 3, 1]}, columns={"ranks": "ranking"})[0] == ("z", "x", 1)
    assert outcomes({**row, "ranking": [2, 3, 1]}, columns={"order": "ranking"})[0] == ("y", "z", 1)


def test_scored_rows_that_share_a_prompt_are_compared():
    rows = [
        {"prompt": p, "response": text, "stars": n}
        for p, text, n in [("p", "y", 1), ("q", "z", 5), ("p", "x", 4)]
    ]
    read = read_comparisons(rows, Reading(columns={"scores": "stars"}))
    assert [(pair.chosen, pair.rejected) for pair in read.records] == [("x", "y")]
    assert read.skipped == {"fewer than two replies": 1}


def test_columns_outrank_known_names():
    row = {"prompt": "p", "chosen": "x", "rejected": "y", "edited": "z"}
    assert read_replies([row], Reading(columns={"completion": "edited"})).records[0].completion == "z"
    assert outcomes(row, columns={"chosen": "rejected", "rejected": "chosen"}) == [Y_WINS]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, r'columns "q", "fine", "poor", which fit no known layout.*--columns'),
        ({"promt": "q"}, "Did you mean prompt"),
        ({"prompt": "question"}, 'no column "question"'),
        ({"prompt": "q", "chosen": "fine"}, "with these --columns fit no known layout"),
    ],
)
def test_columns_that_do_not_fit_are_explained(columns, message):
    with pytest.raises(InputError, match=message):
        pairs({"q": "p", "fine": "x", "poor": "y"}, columns=columns)
