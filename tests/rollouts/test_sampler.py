from collections import Counter

import enumerable
import opened
import pytest
import tiny
import torch
from scipy.stats import chisquare
from transformers import GenerationConfig

from kleash import InputError
from kleash.data.records import Prompt
from kleash.rollouts.local_sampler import Sampler, draw
from kleash.rollouts.token_stats import compute_token_stats
from kleash.tokenization.prompts import encode_prompt, encode_prompts


def sample(model, texts, cap=4, stop=(), key=(0,)):
    return Sampler(model, stop).sample(opened.prompts(model, texts, cap), key)


def test_replies_follow_the_whole_tempered_softmax_whatever_the_generation_config_says(tmp_path):
    pair = tiny.language_model()
    pair[0].generation_config = GenerationConfig(
        do_sample=True, top_k=2, min_p=0.3, temperature=0.1, repetition_penalty=1.3, eos_token_id=0
    )
    model = opened.language_model(tiny.save(pair, tmp_path), temperature=0.7)
    expected = Counter()
    for reply, logprob in zip(
        enumerable.REPLIES, enumerable.log_probabilities(pair[0], ["a b"], 0.7)[0], strict=True
    ):
        expected[reply[:2]] += 6000 * logprob.exp().item()
    seen = Counter(one.tokens[:2] for one in sample(model, ["a b"] * 6000))
    assert chisquare([seen[start] for start in expected], list(expected.values())).pvalue > 1e-3


def test_a_token_of_probability_zero_is_never_drawn():
    distribution = torch.tensor([[0.0, 0.5, 0.0, 0.5, 0.0]] * 3).log()
    assert draw(distribution, torch.tensor([0.0, 0.5, 1 - 2**-24])).tolist() == [3, 1, 1]


def test_neighbours_and_micro_batches_do_not_change_a_reply():
    pair = tiny.language_model("gpt2")
    texts = ["a b", "c d e f " * 5, "b a"] * 3
    together = sample(opened.language_model(pair), texts, 10)
    small = opened.language_model(pair, micro_batch_tokens=1)
    alone = [
        Sampler(small).sample(opened.prompts(small, [t], 10), (0,), first=i)[0] for i, t in enumerate(texts)
    ]
    assert [one.tokens for one in together] == [one.tokens for one in alone]


def test_finished_rows_are_dropped():
    model = opened.language_model(tiny.language_model())
    fed = []
    model.network.get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel()))
    samples = sample(model, ["a b"] * 20, 30)
    assert sum(fed) == 2 + sum(len(one.tokens) - 1 for one in samples)


def test_any_stop_id_ends_a_reply_but_not_a_prompt():
    pair = tiny.language_model()
    pair[0].generation_config.eos_token_id = [0, 6]
    samples = sample(opened.language_model(pair), ["a f <eos> b"] * 60, 5)
    assert {one.tokens[-1] for one in samples if one.finished} == {0, 6}
    for one in samples:
        assert not {0, 6} & set(one.tokens[:-1])
        assert "f" not in one.text
        assert one.finished or len(one.tokens) == 5


def test_a_sampled_pad_token_is_a_token_like_any_other():
    network, tokenizer = tiny.language_model()
    tokenizer.pad_token = "a"
    model = opened.language_model((network, tokenizer))
    samples = [one for one in sample(model, ["b c"] * 40) if 1 in one.tokens[:-1]]
    assert samples
    logprobs = compute_token_stats(samples, model, model).logprobs
    for row, one in zip(logprobs, samples, strict=True):
        torch.testing.assert_close(row[: len(one.tokens)], opened.plain_logprobs(network, one.example))


def test_ids_beyond_the_tokenizer_are_never_drawn():
    model = opened.language_model(tiny.language_model(vocab_size=64))
    assert max(token for one in sample(model, ["a b"] * 50) for token in one.tokens) == 6


def test_a_stop_text_of_several_tokens_ends_the_reply_and_is_left_out():
    model = opened.language_model(tiny.language_model())
    free, stopped = (sample(model, ["a b"] * 200, 8, stop) for stop in ((), ("c d", "e e")))
    assert sum(one.ending == "stop text" for one in stopped) > 5
    for whole, one in zip(free, stopped, strict=True):
        assert one.text == min(whole.text.partition("c d")[0], whole.text.partition("e e")[0], key=len)
        assert (one.ending == "stop text") == (one.text != whole.text)
        assert one.ending != "stop text" or one.tokens[-2:] in ((3, 4), (5, 5))


def test_the_default_cap_shrinks_to_fit_and_a_given_one_must_fit():
    encoder = opened.language_model(tiny.language_model()).encoder
    long = Prompt("a b " * 60, place="prompts.txt, row 7")
    assert [encode_prompt(prompt, encoder, None).cap for prompt in (Prompt("a b"), long)] == [64, 8]
    with pytest.raises(InputError, match=r"row 7.*Lower --max-new-tokens to 8"):
        encode_prompt(long, encoder, 9)


def test_a_prompt_that_fills_the_context_is_named_or_counted(capsys):
    encoder = opened.language_model(tiny.language_model()).encoder
    prompts = [Prompt("a b"), Prompt("a b " * 64, place="prompts.txt, row 2")]
    with pytest.raises(InputError, match=r"row 2.*no room"):
        encode_prompts(prompts, encoder, None, skip_bad_rows=False)
    assert len(encode_prompts(prompts, encoder, None, skip_bad_rows=True)) == 1
    assert "1 because the prompt leaves no room" in capsys.readouterr().err
    with pytest.raises(InputError, match="No prompt is left"):
        encode_prompts(prompts[1:], encoder, None, skip_bad_rows=True)


def test_exact_kl_agrees_with_enumeration():
    first, second = tiny.language_model(seed=0), tiny.language_model(seed=1)
    policy, reference = opened.language_model(first), opened.language_model(second)
    exact = enumerable.distance(*(enumerable.log_probabilities(pair[0], ["a b"]) for pair in (first, second)))
    drift = compute_token_stats(sample(policy, ["a b"] * 3000), policy, reference)
    assert drift.kl_per_reply == pytest.approx(exact, rel=0.05)
    assert drift.kl.min() >= 0
