"""`sft`, and the loop that it shares with `reward` and `dpo`."""

import math
import signal
from pathlib import Path

import opened
import pytest
import tiny
import torch
from enumerable import REPLIES, TEXTS, log_probabilities
from outputs import column, metrics, resolved, rows, snapshot, weights
from transformers import AutoModelForCausalLM, AutoTokenizer

import kleash
from kleash import InputError
from kleash.supervised import loop
from kleash.tokenization.sequences import Example

PAIRS = [{"prompt": prompt, "chosen": " a b", "rejected": " c"} for prompt in tiny.prompts()]
pytestmark = pytest.mark.usefixtures("no_report")


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture(params=["sft", "reward", "dpo"])
def fit(request, new_folder):
    def run(data=PAIRS, **settings):
        sampling = {"max_new_tokens": 4} if request.param == "dpo" else {}
        settings = {"out": new_folder(), "batch_size": 8, "lr": 1e-3, **sampling, **settings}
        return getattr(kleash, request.param)(tiny.language_model(), data, **settings)

    return run


def test_each_setting_changes_what_is_learned(fit):
    long = [{**pair, "prompt": pair["prompt"] + " a b c d e"} for pair in PAIRS]
    changes = [
        {},
        {"seed": 1},
        {"lr": 1e-2},
        {"batch_size": 4},
        {"epochs": 2},
        {"lora_rank": 2},
        {"max_length": 8},
    ]
    changes += [{"max_grad_norm": 1e-8}, {"eval_data": [{**PAIRS[0], "prompt": "a"}]}, {"dtype": "bfloat16"}]
    learned = {weights(fit(long, **change).out).double().square().sum().item() for change in changes}
    assert len(learned) == len(changes)


def test_sft_teaches_a_template_with_tools_and_trains_on_calls_but_not_on_results(tmp_path, monkeypatch):
    source = (Path(__file__).parents[2] / "examples/calculator/template.jinja").read_text(encoding="utf-8")
    source = source.replace("<|im_start|>", "<|start|>").replace("<|im_end|>", "<|end|>")
    (template := tmp_path / "tools.jinja").write_text(source, encoding="utf-8")
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    working = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "77"}]
    tools = [{"name": "add", "description": "Adds.", "parameters": {"properties": {"a": {}}}}]
    data = [{"messages": [*chat(q), *working, chat("", "done")[1]], "tools": tools} for q in "abcd"]
    model, tokenizer = tiny.language_model("gpt2", tiny.text_tokenizer(tiny.CHAT_TEMPLATE), n_positions=256)
    with pytest.raises(InputError, match="drops tool"):
        kleash.sft((model, tokenizer), data, tmp_path / "own")

    trained, encode = [], kleash.stages.sft.encode_demonstration
    monkeypatch.setattr(
        "kleash.stages.sft.encode_demonstration", lambda *given: trained.append(encode(*given)) or trained[-1]
    )
    result = kleash.sft((model, tokenizer), data, tmp_path / "sft", chat_template=template)
    (example,), _ = trained[0]
    assert "77" in tokenizer.decode(example.tokens)
    assert tokenizer.decode([example.tokens[at] for at in example.trained]) == (
        '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><|end|>done<|end|>'
    )
    assert AutoTokenizer.from_pretrained(result.model).chat_template == source
    assert tokenizer.chat_template == tiny.CHAT_TEMPLATE

    for text, complaint in {
        source.replace("Tools:", "Functions:"): "--chat-template has changed",
        "chatml": "not a Jinja template",
        "{% for one in messages %}": "--chat-template .*line 1",
    }.items():
        template.write_text(text, encoding="utf-8")
        with pytest.raises(InputError, match=complaint):
            kleash.sft((model, tokenizer), data, tmp_path / "sft", chat_template=template)


def test_micro_batches_change_nothing(fit):
    uneven = [{**pair, "chosen": " a" * (1 + index % 5)} for index, pair in enumerate(PAIRS)]
    whole, split = (metrics(fit(uneven, micro_batch_tokens=tokens).out) for tokens in (10_000, 1))
    for first, second in zip(whole, split, strict=True):
        assert first["loss"] == pytest.approx(second["loss"], rel=1e-4)
        assert first["grad_norm"] == pytest.approx(second["grad_norm"], rel=1e-3)


def test_an_interrupted_run_resumes_exactly_and_a_finished_one_is_left_alone(fit, tmp_path, monkeypatch):
    settings = {"epochs": 2, "lora_rank": 2, "checkpoint_every": 100}
    mean_losses, calls = loop.mean_losses, []

    def interrupting(*args, **options):
        calls.append(None)
        if len(calls) == 6:
            signal.raise_signal(signal.SIGTERM)
        return mean_losses(*args, **options)

    monkeypatch.setattr(loop, "mean_losses", interrupting)
    with pytest.raises(KeyboardInterrupt):
        fit(**settings, out=tmp_path / "run")
    with pytest.raises(InputError, match="--data has changed"):
        fit(PAIRS[1:], **settings, out=tmp_path / "run")
    resumed, whole = fit(**settings, out=tmp_path / "run"), fit(**settings)
    assert len(calls) == 6 + 3 + 8
    assert torch.equal(weights(resumed.out), weights(whole.out))
    assert metrics(resumed.out) == metrics(whole.out)
    before = snapshot(resumed.out)
    assert fit(**settings, out=tmp_path / "run") == resumed
    assert snapshot(resumed.out) == before


def test_whole_prompts_are_held_out_and_an_overlap_only_warns(fit, capsys):
    assert fit(PAIRS * 3, batch_size=1000).steps == 1
    assert "Training on 81, and evaluating on 9" in capsys.readouterr().err
    fit(eval_data=PAIRS[:4])
    assert "4 prompts of --eval-data overlap" in capsys.readouterr().err
    fit(PAIRS[:2])
    assert "too few to hold any out" in capsys.readouterr().err


def test_a_length_beyond_the_context_is_refused(fit, tmp_path):
    with pytest.raises(InputError, match="context of 128"):
        fit(max_length=129, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_sft_learns_the_replies_and_to_end_them_though_pad_is_eos(new_folder):
    network, tokenizer = tiny.language_model()
    tokenizer.pad_token = tokenizer.eos_token
    data = [{"prompt": "a b", "completion": " c d"}] * 3 + [{"prompt": "a b", "completion": " e"}]
    result = kleash.sft((network, tokenizer), data, new_folder(), epochs=100, lr=1e-2)
    learned = log_probabilities(result.model, ["a b"])[0].exp()
    assert [learned[TEXTS.index(text)] for text in (" c d", " e")] == pytest.approx([0.75, 0.25], abs=0.03)
    assert result.loss == pytest.approx(-(3 * math.log(0.75) + math.log(0.25)) / 11, abs=0.02)
    before = log_probabilities(network, ["a b"])[0]
    expected = -(3 * before[REPLIES.index((3, 4, 0))] + before[REPLIES.index((5, 0))]).item() / 11
    assert result.loss_before == pytest.approx(expected, abs=1e-5) == column(result, "loss")[0]


def test_sft_takes_its_loss_on_assistant_turns_and_their_terminator_only(new_folder):
    network, tokenizer = tiny.language_model(tokenizer=tiny.text_tokenizer(tiny.CHAT_TEMPLATE))
    turns = chat("Q", "A", "R", "B")
    ids = tuple(tokenizer.encode(tokenizer.apply_chat_template(turns, tokenize=False)))
    starts = [ids.index(tokenizer.convert_tokens_to_ids(reply)) for reply in "AB"]
    expected = -opened.plain_logprobs(
        network, Example(ids, [start + i for start in starts for i in (0, 1)])
    ).mean()
    result = kleash.sft((network, tokenizer), [{"messages": turns}], new_folder())
    assert column(result, "loss") == pytest.approx([expected.item()], abs=1e-5)


def test_a_base_model_trained_on_chats_keeps_the_template_it_was_trained_with(new_folder, tmp_path):
    policy = tiny.language_model(tokenizer=tiny.text_tokenizer())
    result = kleash.sft(policy, [{"messages": chat("Q", "the film")}], new_folder(), epochs=80, lr=1e-2)
    tokenizer = AutoTokenizer.from_pretrained(result.model)
    inputs = tokenizer.apply_chat_template(chat("Q"), add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(result.model).generate(**inputs, max_new_tokens=20)[0]
    assert tokenizer.decode(ids) == "\n\nHuman: Q\n\nAssistant: the film<eos>"
    kleash.generate(result.out, ["Q"], tmp_path / "replies.jsonl", temperature=0.1)
    assert rows(tmp_path / "replies.jsonl")[0]["completion"] == "the film"


def test_what_is_cut_or_dropped_for_a_model_is_counted_and_none_left_is_an_error(new_folder, capsys):
    policy = tiny.language_model(tokenizer=tiny.text_tokenizer(tiny.CHAT_TEMPLATE))
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    data = [
        {"messages": turns}
        for turns in (chat("Q", "A"), chat("Q" * 50, "A"), chat("R", "A" * 50), [*chat("Q"), call])
    ]
    account = resolved(kleash.sft(policy, data, new_folder(), max_length=32))["data"]
    assert account["skipped"] == {"the model's chat template drops tool calls": 1}
    assert account["cut"] == {"the start of the prompt was cut": 2, "the end of the reply was cut": 1}
    assert "row 4" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"Nothing in data is left.*drops tool calls"):
        kleash.sft(policy, data[3:], new_folder())


def test_sft_then_reward_then_ppo_each_take_the_last_ones_folder(new_folder, train):
    examples = [
        {"prompt": prompt, "completion": text} for prompt in tiny.prompts() for text in (" a b", " c")
    ]
    reference = kleash.sft(tiny.language_model(), examples, new_folder(), epochs=25, lr=1e-2)
    model = kleash.reward(reference.out, PAIRS, new_folder(), epochs=10)
    result = train(policy=reference.out, reward=model.out, steps=15, batch_size=16, beta=0.5)
    before, after = (
        log_probabilities(run.model, ["d e"])[0, TEXTS.index(" a b")].exp() for run in (reference, result)
    )
    assert model.accuracy == 1
    assert 0.3 < before < 0.7 < after
