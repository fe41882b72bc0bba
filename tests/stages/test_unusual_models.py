"""Tokenizers, configs and data that are less tidy than most."""

import copy
import json
import math
from pathlib import Path
from types import MethodType

import pytest
import tiny
import torch
from accelerate.utils import convert_outputs_to_fp32
from outputs import column, metrics, rows, weights
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast, ProcessorMixin

import kleash
from kleash import InputError, KleashError
from kleash.models.finding import find_model
from kleash.runs.folder import Rules

PAIRS = [{"prompt": prompt, "chosen": " a b", "rejected": " c"} for prompt in tiny.prompts()]
pytestmark = pytest.mark.usefixtures("no_report")


def margin(reward, data, tmp_path):
    scored = rows(kleash.score(reward, data, tmp_path / "scores.jsonl").out)
    return sum(row["chosen_score"] - row["rejected_score"] for row in scored) / len(scored)


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_reward_model_made_from_a_labelled_classifier_opens(tmp_path, is_saved):
    base = tiny.classifier(num_labels=2, problem_type="single_label_classification")
    result = kleash.reward(
        tiny.save(base, tmp_path / "base") if is_saved else base, PAIRS, tmp_path / "rm", epochs=5
    )
    assert margin(result.out, PAIRS, tmp_path) > 0


def test_a_reward_model_starts_from_a_language_models_adapter(tmp_path):
    sft = kleash.sft(
        tiny.save(tiny.language_model(), tmp_path / "base"), PAIRS, tmp_path / "sft", lora_rank=2
    )
    first, second = (kleash.reward(sft.out / name, PAIRS, tmp_path / name) for name in ("adapter", "model"))
    torch.testing.assert_close(weights(first.out), weights(second.out))


def test_strings_among_chats_are_trained_as_the_export_will_read_them(new_folder):
    policy = tiny.language_model(tokenizer=tiny.text_tokenizer())
    chats = [{**pair, "prompt": [{"role": "user", "content": pair["prompt"]}]} for pair in PAIRS[:4]]
    for command in (kleash.sft, kleash.reward):
        mixed, uniform = (command(policy, data, new_folder()) for data in ([chats[0], *PAIRS[1:4]], chats))
        assert torch.equal(weights(mixed.out), weights(uniform.out))


@pytest.mark.parametrize("unknown", [None, "?"])
def test_words_that_would_run_together_stay_apart(new_folder, unknown):
    backend = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate(["<eos>", "?", "x", "y", "z"])}, unknown)
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    policy = tiny.language_model(
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    )
    glued, spaced = (
        [{"prompt": "x y", "chosen": f"{space}z x", "rejected": f"{space}y"}] for space in ("", " ")
    )
    for command in (kleash.sft, kleash.reward):
        assert metrics(command(policy, glued, new_folder()).out) == metrics(
            command(policy, spaced, new_folder()).out
        )
    if unknown is None:
        with pytest.raises(InputError, match=r"row 2.*cannot encode"):
            kleash.generate(policy, ["x y", "x q"], new_folder())


def test_tokens_that_the_model_has_no_embedding_for(new_folder, tmp_path, train):
    network, tokenizer = tiny.language_model()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    uneven = [{**pair, "rejected": " c" * (1 + index % 3)} for index, pair in enumerate(PAIRS)]
    assert (
        margin(kleash.reward((network, tokenizer), uneven, new_folder(), epochs=5).out, uneven, tmp_path) > 0
    )
    with pytest.raises(InputError, match=r"row 1.*no embedding for the token <pad>"):
        train(policy=(network, tokenizer), prompts=["a <pad>"])


def test_a_fallback_model_with_a_short_context(tmp_path):
    sizes = {"hidden_size": 32, "num_layers": 1, "num_heads": 4, "attention_types": [[["global"], 1]]}
    policy = tiny.language_model("gpt_neo", tiny.text_tokenizer(), max_position_embeddings=32, **sizes)
    assert kleash.generate(policy, ["ab", "x" * 20], tmp_path / "replies.jsonl").rows == 2


@pytest.mark.parametrize("row", [{"prompt": "a b " * 100}, {}], ids=["too long", "absent"])
def test_dpo_takes_the_prompts_that_sft_takes(new_folder, row):
    result = kleash.dpo(tiny.language_model(), [{**row, "chosen": "a b", "rejected": "c"}], new_folder())
    assert column(result, "loss") == pytest.approx([math.log(2)])
    assert result.figures["kl"]["mean"] > 0


def test_a_judge_that_fails_during_dpo_loses_no_step(new_folder, tmp_path):
    calls = []

    def judge(completions):
        calls.append(None)
        if len(calls) == 2:
            raise ConnectionError
        return [len(text) for text in completions]

    settings = {
        "judge": judge,
        "batch_size": 4,
        "eval_every": 3,
        "checkpoint_every": 100,
        "max_new_tokens": 4,
    }
    with pytest.raises(KleashError, match="ConnectionError"):
        kleash.dpo(tiny.language_model(), PAIRS, tmp_path / "run", **settings)
    assert (tmp_path / "run" / "checkpoints" / "step-000003").is_dir()
    resumed, whole = (
        kleash.dpo(tiny.language_model(), PAIRS, out, **settings) for out in (tmp_path / "run", new_folder())
    )
    assert metrics(resumed.out) == metrics(whole.out)


def autocast_by_accelerate(network):
    """What `Accelerator.prepare` leaves on a model under mixed precision."""
    network._original_forward = network.forward
    autocast = torch.autocast("cpu", torch.bfloat16)(network.forward.__func__)
    network.forward = MethodType(convert_outputs_to_fp32(autocast), network)
    return network


def compiled(network):
    return torch.compile(network, backend="eager")


def compiled_blocks(network):
    network.model.layers = torch.nn.ModuleList(map(compiled, network.model.layers))
    return network


def made_under_inference_mode(network):
    with torch.inference_mode():
        return copy.deepcopy(network)


@pytest.mark.parametrize(
    "wrap",
    [torch.nn.DataParallel, compiled, compiled_blocks, autocast_by_accelerate, made_under_inference_mode],
)
def test_a_model_that_a_trainer_has_wrapped(new_folder, tmp_path, wrap):
    def outcome(name, wrap):
        (network, tokenizer), (reward, its_tokenizer) = tiny.language_model(), tiny.classifier("llama")
        trained = kleash.sft((wrap(network), tokenizer), PAIRS[:4], new_folder(), lora_rank=2)
        scored = kleash.score((wrap(reward), its_tokenizer), PAIRS[:4], tmp_path / f"{name}.jsonl")
        return weights(trained.out).tolist(), rows(scored.out)

    assert outcome("wrapped", wrap) == outcome("plain", lambda network: network)


def test_a_loaded_model_without_its_weights_is_refused(new_folder):
    network, tokenizer = tiny.language_model()
    with pytest.raises(InputError, match="sharded, offloaded or not read"):
        kleash.sft((network.to("meta"), tokenizer), PAIRS, new_folder())


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_callers_mode_changes_nothing(train, mode, dtype):
    settings = {"steps": 1, "dtype": dtype, "gradient_checkpointing": True}
    expected = train(**settings)
    with mode():
        found = train(**settings)
    assert torch.equal(weights(found.out), weights(expected.out))


def test_a_processor_gives_its_tokenizer_and_template():
    processor = object.__new__(ProcessorMixin)
    processor.tokenizer, processor.chat_template = tiny.text_tokenizer(), tiny.CHAT_TEMPLATE
    spec = find_model((tiny.language_model()[0], processor), "--policy", trust_remote_code=False)
    assert spec.tokenizer.chat_template == tiny.CHAT_TEMPLATE
    assert processor.tokenizer.chat_template is None


def test_a_template_that_only_the_processor_has(tmp_path):
    tiny.save(tiny.language_model(tokenizer=tiny.text_tokenizer()), tmp_path)
    stored = json.dumps({"chat_template": tiny.CHAT_TEMPLATE})
    (tmp_path / "chat_template.json").write_text(stored, encoding="utf-8")
    for rules, template in ((Rules.CURRENT, tiny.CHAT_TEMPLATE), (Rules.FIRST, None)):
        assert find_model(tmp_path, "--policy", False, rules=rules).tokenizer.chat_template == template


@pytest.mark.parametrize("is_loaded", [False, True])
def test_mistrals_own_tokenizer_format(tmp_path, is_loaded):
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    tekken = json.loads((data / "tekken_240911.json").read_bytes())
    tekken["config"]["default_vocab_size"], tekken["vocab"] = 1400, tekken["vocab"][:400]
    network, _ = tiny.language_model("mistral", vocab_size=1400, eos_token_id=2)
    base = tmp_path / "base"
    network.save_pretrained(base)
    (base / "tekken.json").write_text(json.dumps(tekken), encoding="utf-8")
    theirs, chat = AutoTokenizer.from_pretrained(base), [{"role": "user", "content": "Hello"}]
    result = kleash.sft((network, theirs) if is_loaded else base, PAIRS[:4], tmp_path / "run")
    exported = AutoTokenizer.from_pretrained(result.model)
    assert exported.apply_chat_template(chat)["input_ids"] == theirs.apply_chat_template(chat)["input_ids"]
