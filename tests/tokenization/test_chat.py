import pytest
import tiny

from kleash import InputError
from kleash.data.records import Comparison, Prompt, Reply
from kleash.settings.shared import Prompting
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.templates import transcript

THINKING = tiny.CHAT_TEMPLATE.replace(
    "assistant\n{% endif %}",
    "assistant\n{% if enable_thinking is not false %}<think>\n{% endif %}{% endif %}",
)
CALL = {"type": "function", "function": {"name": "search", "arguments": {"for": "cats"}}}


def tokenizer(template=None, bos=False, train_on=(), **prompting):
    return ChatTokenizer(tiny.text_tokenizer(template, bos), Prompting(**prompting), [], 128, None, train_on)


def chat(*texts):
    return tuple({"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts))


def read(tokenizer, reply):
    """The whole text, and the trained text, of each example."""
    decode = tokenizer.pretrained.decode
    return [(decode(example.tokens), decode(example.targets)) for example in tokenizer.examples(reply)]


@pytest.mark.parametrize(
    ("template", "prompt_format", "expected"),
    [
        (None, "auto", "the film"),
        (tiny.CHAT_TEMPLATE, "auto", "<|start|>user\nthe film<|end|>\n<|start|>assistant\n"),
        (tiny.CHAT_TEMPLATE, "raw", "the film"),
        (None, "chat", "\n\nHuman: the film\n\nAssistant:"),
    ],
)
def test_a_string_is_a_user_turn_where_there_is_a_template(template, prompt_format, expected):
    one = tokenizer(template, prompt_format=prompt_format)
    assert one.pretrained.decode(one.prompt(Prompt("the film"))) == expected


@pytest.mark.parametrize("text", ["the film", "<bos>the film"])
@pytest.mark.parametrize("template", [None, "{{ bos_token }}" + tiny.CHAT_TEMPLATE])
def test_bos_comes_once(template, text):
    ids = tokenizer(template, bos=True).prompt(Prompt(text if template is None else "the film"))
    assert (ids[0], ids.count(2)) == (2, 1)


@pytest.mark.parametrize("completion", [" was good", " was good<eos>"])
def test_a_completion_is_trained_with_exactly_one_terminator(completion):
    assert read(tokenizer(), Reply(Prompt("the film"), completion)) == [
        ("the film was good<eos>", " was good<eos>")
    ]


def test_a_token_never_spans_the_end_of_the_prompt():
    one, prompt = tokenizer(), Prompt("the film ")
    (example,) = one.examples(Reply(prompt, "was good"))
    assert example.tokens[: example.trained[0]] == one.prompt(prompt)
    assert one.pretrained.decode(example.targets) == "was good<eos>"


def test_only_assistant_turns_and_their_end_are_trained():
    one = tokenizer(tiny.CHAT_TEMPLATE)
    prompt = Prompt(chat("Q1", "A1", "Q2"))
    assert read(one, Reply(prompt, "A2", whole_conversation=True))[0][1] == "A1<|end|>A2<|end|>"
    assert read(one, Reply(prompt, "A2"))[0][1] == "A2<|end|>"


def test_the_templates_end_of_turn_stops_a_reply_though_no_config_lists_it():
    assert tokenizer(tiny.CHAT_TEMPLATE).stop_ids == (0, 4)


def test_equivalent_layouts_give_equal_ids():
    one = tokenizer(tiny.CHAT_TEMPLATE)
    as_turn = ({"role": "assistant", "content": "A"},)
    assert one.examples(Reply(Prompt("Q"), "A")) == one.examples(Reply(Prompt(chat("Q")), as_turn))


def test_template_options_reach_the_template_and_unknown_ones_are_refused():
    one = tokenizer(THINKING, template_options={"enable_thinking": False})
    assert "<think>" not in one.prompt_text(Prompt("Q"))
    with pytest.raises(InputError, match="Did you mean enable_thinking"):
        tokenizer(THINKING, template_options={"enable_thinkng": False})


def test_tool_calls_are_trained_or_refused_but_never_dropped():
    reply = Reply(
        Prompt("Q", place="data, row 3"), ({"role": "assistant", "content": "", "tool_calls": [CALL]},)
    )
    assert "cats" in read(tokenizer(), reply)[0][1]
    with pytest.raises(InputError, match=r"row 3.*drops tool calls"):
        tokenizer(tiny.CHAT_TEMPLATE).examples(reply)
    with pytest.raises(InputError, match="drops tool definitions"):
        tokenizer(tiny.CHAT_TEMPLATE).prompt(Prompt("Q", tools=(CALL,)))


def test_a_continuation_keeps_the_space_that_joins_it_to_its_prompt():
    one = ChatTokenizer(tiny.word_tokenizer(), Prompting(), [], 128)
    assert one.reply_text((1, 2), (3, 4), continues_text=True) == " c d"


def test_pieces_join_to_the_text_even_where_a_token_is_half_a_character():
    one, prompt = tokenizer(), Prompt("the")
    ids = (*one.pretrained.encode(" film é猫"), 0)
    pieces = one.token_texts(one.prompt(prompt), ids, True, " film é猫")
    assert len(pieces) == len(ids)
    assert [piece for piece in pieces if piece] == [" film", " ", "é", "猫"]


def test_a_transcript_with_no_model_to_lend_a_template_keeps_the_tools():
    prompt = Prompt(({"role": "user", "content": "Hi"},), tools=({"name": "<é>"},))
    assert transcript(prompt) == '\n\nTools: [{"name": "<é>"}]\n\nHuman: Hi\n\nAssistant: '


@pytest.mark.parametrize(
    ("template", "prompt", "replies", "warns"),
    [
        (None, "the film", ["was good", "was bad", " was good"], True),
        (None, "the film?", ["it was good"], True),
        (None, "the film", ["s were good", " was bad", " was good"], False),
        (None, "the film\n", ["was good"], False),
        (None, "the film (", ["a good one)"], False),
        (None, "the film", [", at last"], False),
        (None, "映画は", ["良かった"], False),
        (tiny.CHAT_TEMPLATE, "the film", ["was good"], False),
    ],
)
def test_replies_that_mostly_run_on_from_their_prompt_are_warned_of(template, prompt, replies, warns, capsys):
    asked = Prompt(prompt, place="votes.csv, row 2")
    for records in (
        [Reply(asked, reply) for reply in replies],
        [Comparison(asked, reply, reply) for reply in replies],
    ):
        tokenizer(template, train_on=records)
        warning = f"{prompt + replies[0]!r} (votes.csv, row 2). Begin each with a space"
        assert (warning in capsys.readouterr().err) is warns
