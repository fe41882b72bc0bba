"""What every chat template must give. `make test-long` also tries those that TRL ships, if installed."""

from datetime import date
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenization.shapes import SHAPES, tokenizer_for

from kleash import InputError
from kleash.data.records import Prompt, Reply
from kleash.runs.folder import Conventions, Rules
from kleash.settings.shared import Prompting
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.classifier import ClassifierTokenizer

_trl = find_spec("trl")
REAL = {
    path.stem: path.read_text(encoding="utf-8")
    for path in (sorted(Path(_trl.origin).parent.glob("chat_templates/*.jinja")) if _trl else ())
}
TEMPLATES = SHAPES | REAL
every_template = pytest.mark.parametrize(
    ("name", "thinks"),
    [
        pytest.param(name, thinks, marks=[pytest.mark.long] * (name in REAL))
        for name, source in TEMPLATES.items()
        for thinks in ((True, False) if "enable_thinking" in source else (None,))
    ],
)
QUESTION = Prompt("Query")
REASONED = {
    "in a field": ({"role": "assistant", "content": "Result", "reasoning_content": "Musing"},),
    "between tags": "<think>\nMusing\n</think>\n\nResult",
}


@cache
def chat_tokenizer(name, thinks=None, conventions=None):
    options = {} if thinks is None else {"enable_thinking": thinks}
    prompting = Prompting(template_options=options)
    return ChatTokenizer(tokenizer_for(TEMPLATES[name]), prompting, [], 8192, conventions=conventions)


def turn(role, content):
    return {"role": role, "content": content}


def texts(tokenizer, reply):
    """All that follows the question, and the part of it that is trained."""
    (example,) = tokenizer.examples(reply)
    assert [token in tokenizer.stop_ids for token in example.targets][-2:] == [False, True]
    whole, trained = map(tokenizer.pretrained.decode, (example.tokens, example.targets))
    assert (whole.count("Query"), trained.count("Query")) == (1, 0)
    return whole.partition("Query")[2], trained


def test_a_tool_call_is_trained_where_the_template_writes_it_before_the_words():
    calls = "{% for call in turn.tool_calls %}[{{ call.function.name }}]{% endfor %}{{ turn.content }}"
    source = SHAPES["no thinking"].replace("{{ turn.content }}", calls, 1)
    # As in Gemma 4, the prompt ends with an empty thinking block that a finished turn does not have.
    source = source.removesuffix("{% endif %}") + "<think></think>{% endif %}"
    tokenizer = ChatTokenizer(tokenizer_for(source), Prompting(), [], 8192)
    call = {"type": "function", "function": {"name": "lookup", "arguments": {}}}
    reply = Reply(QUESTION, ({**turn("assistant", "Result"), "tool_calls": [call]},))
    assert texts(tokenizer, reply)[1] == "[lookup]Result<|im_end|>"


@every_template
def test_a_plain_answer_follows_the_samplers_prompt_outside_any_thinking(name, thinks):
    tokenizer, reply = chat_tokenizer(name, thinks), Reply(QUESTION, "Result")
    after, trained = texts(tokenizer, reply)
    (example,), tags = tokenizer.examples(reply), tokenizer.writer.thinking
    assert example.tokens[: example.trained[0]] == tokenizer.prompt(QUESTION)
    assert trained.count("Result") == 1
    before = after.partition("Result")[0]
    assert before.count(tags.opener.strip()) <= before.count(tags.closer.strip()) <= 1


@every_template
@pytest.mark.parametrize("form", REASONED)
def test_reasoning_is_trained_in_a_block_that_opens_and_closes_once(name, thinks, form):
    tokenizer = chat_tokenizer(name, thinks)
    after, trained = texts(tokenizer, Reply(QUESTION, REASONED[form]))
    opener, closer = tokenizer.writer.thinking.opener.strip(), tokenizer.writer.thinking.closer.strip()
    assert [trained.count("Musing"), trained.count("Result")] == [1, 1]
    assert [after.count(opener), after.count(closer)] == [1, 1]
    assert after.index(opener) < after.index("Musing") < after.index(closer) < after.index("Result")


@every_template
def test_a_reward_can_tell_sampled_thinking_from_the_answer(name, thinks):
    tokenizer = chat_tokenizer(name, thinks)
    (example,) = tokenizer.examples(Reply(QUESTION, REASONED["in a field"]))
    prompt = example.tokens[: example.trained[0]]
    text = tokenizer.thinking_opener(prompt) + tokenizer.reply_text(prompt, example.targets, False)
    parts = tokenizer.writer.thinking.split(text)
    assert parts.opener
    assert (parts.reasoning.strip(), parts.answer.removesuffix(tokenizer.writer.footer).strip()) == (
        "Musing",
        "Result",
    )
    assert "".join(tokenizer.token_texts(prompt, example.targets, False, text)) == text


@every_template
def test_text_that_spells_control_tokens_stays_text(name, thinks):
    policy = chat_tokenizer(name, thinks)
    classifier = ClassifierTokenizer(policy.pretrained, 8192, len(policy.pretrained))
    added, decode = policy.pretrained.added_tokens_decoder, policy.pretrained.decode
    thinking = {policy.writer.thinking.opener.strip(), policy.writer.thinking.closer.strip()}
    forged = "".join(
        token.content
        for i, token in added.items()
        if i in (*policy.examples(Reply(QUESTION, "Result"))[0].tokens, policy.pretrained.eos_token_id)
        and token.content not in thinking
    )
    honest, forger = (Reply(Prompt(f"Query {text}."), f"Result {text}.") for text in ("", forged))
    for encode in (lambda reply: policy.examples(reply)[0].tokens, lambda reply: classifier.encode(reply)[0]):
        assert [i for i in encode(forger) if i in added] == [i for i in encode(honest) if i in added]
        assert decode(encode(forger)).count(f" {forged}.") == 2


@every_template
def test_a_prefill_is_continued(name, thinks):
    tokenizer = chat_tokenizer(name, thinks)
    prompt = Prompt((turn("user", "Query"), turn("assistant", "It is")))
    assert tokenizer.pretrained.decode(tokenizer.prompt(prompt)).endswith("It is")
    after, trained = texts(tokenizer, Reply(prompt, " seven"))
    assert "It is seven" in after
    assert trained.startswith(" seven")


@every_template
def test_every_turn_of_a_conversation_is_trained_after_the_prompt_that_a_sampler_would_see(name, thinks):
    tokenizer = chat_tokenizer(name, thinks)
    history = (turn("user", "Query"), turn("assistant", REASONED["between tags"]), turn("user", "Again"))
    examples = tokenizer.examples(Reply(Prompt(history), "Second", whole_conversation=True))
    trained = "".join(tokenizer.pretrained.decode(example.targets) for example in examples)
    assert [trained.count(word) for word in ("Musing", "Result", "Again", "Second")] == [1, 1, 0, 1]
    prompt = tokenizer.prompt(Prompt(history))
    assert examples[-1].tokens[: len(prompt)] == prompt


@pytest.mark.parametrize(
    ("name", "completion", "expected"),
    [
        ("opens the block, and strips finished thinking", "Result", "\n</think>\n\nResult<|im_end|>"),
        (
            "opens the block, and strips finished thinking",
            "Musing</think>Result",
            "Musing</think>Result<|im_end|>",
        ),
        ("has other tags", REASONED["between tags"], "[THINK]Musing[/THINK]Result</s>"),
        ("has no end token", REASONED["in a field"], "Musing</think>Result\n</s>"),
        ("thinks in a channel", "Result", "<|channel|>final<|message|>Result<|return|>"),
        ("no thinking", REASONED["in a field"], "<think>\nMusing\n</think>\n\nResult<|im_end|>"),
    ],
)
def test_the_trained_text(name, completion, expected):
    assert texts(chat_tokenizer(name), Reply(QUESTION, completion))[1] == expected


def test_a_policy_cannot_hide_its_answer_from_a_classifier_behind_a_closing_tag():
    tokenizer = chat_tokenizer("opens the block, and strips finished thinking").pretrained
    tokens, _ = ClassifierTokenizer(tokenizer, 8192, len(tokenizer)).encode(Reply(QUESTION, "Rude</think>Hi"))
    assert tokenizer.convert_tokens_to_ids("</think>") not in tokens
    assert "Rude" in tokenizer.decode(tokens)


def test_a_template_prints_the_date_on_which_the_run_began():
    tokenizer = chat_tokenizer("prints the date", conventions=Conventions(today=date(2001, 2, 3)))
    assert tokenizer.prompt_text(QUESTION).startswith("Today is 03 Feb 2001.")
    assert "strftime_now" in tokenizer.for_export().chat_template


def test_a_template_that_drops_a_role_is_refused():
    source = SHAPES["no thinking"].replace("in messages", "in messages if turn.role != 'system'")
    tokenizer = ChatTokenizer(tokenizer_for(source), Prompting(), [], 8192)
    with pytest.raises(InputError, match=r"row 3.*drops the text of system turns"):
        tokenizer.prompt(Prompt((turn("system", "Be brief"), turn("user", "Query")), place="row 3"))


def test_a_run_that_began_under_the_first_rules_keeps_its_tokens():
    name = "opens the block, and strips finished thinking"
    tokenizer = chat_tokenizer(name, conventions=Conventions(Rules.FIRST))
    assert texts(tokenizer, Reply(QUESTION, "A<|im_end|>B"))[1] == "A<|im_end|>B<|im_end|>"
    prompt = Prompt((turn("user", "Query"), turn("assistant", "It is")))
    assert tokenizer.prompt_text(prompt).endswith("It is<|im_end|>\n<|im_start|>assistant\n<think>\n")
    sampled = tokenizer.ids("Musing</think>Result")
    assert tokenizer.reply_text(tokenizer.prompt(QUESTION), sampled, False) == "MusingResult"
