"""`ppo` and `generate` on a running server: the replies, the weights that it is sent, and its faults."""

import copy
import itertools
import threading
from contextlib import ExitStack
from pathlib import Path

import fake_vllm
import peft
import pytest
import tiny
import torch
from enumerable import distance, log_probabilities, optimum, order_reward, table
from fake_vllm import FOR_TRAINING, Failure
from outputs import column, rows

import kleash
from kleash.rollouts.local_sampler import LocalSampler
from kleash.rollouts.server import client, opening

LOAD, RELOAD, COMPLETE = "/v1/load_lora_adapter", "/collective_rpc", "/v1/completions"
PROMPTS = tiny.prompts()[::8]
LONG = pytest.mark.long
# A short context keeps the check's replies short, which is most of a tiny step's work.
SHORT = ("--max-model-len", 8)


def model(**settings):
    return tiny.language_model(num_hidden_layers=1, **settings)


@pytest.fixture
def base(tmp_path):
    return tiny.save(model(), tmp_path / "base")


@pytest.fixture
def serve(base, monkeypatch):
    monkeypatch.setattr(client, "_RETRY_DELAYS", (0.0,))
    with ExitStack() as stack:

        def start(*flags, model=base, stock=False, **options):
            usual = () if stock else FOR_TRAINING
            return stack.enter_context(fake_vllm.serving(model, *usual, *SHORT, *flags, **options))

        yield start


@pytest.fixture
def train(train, base):
    usual = {"policy": base, "prompts": ["a b", "c d"], "lr": 1e-2}
    return lambda server, **settings: train(sampler=getattr(server, "url", server), **usual | settings)


@pytest.fixture
def generate(tmp_path, base):
    def run(server, **settings):
        defaults = {"policy": base, "prompts": PROMPTS, "max_new_tokens": 6}
        sampler = getattr(server, "url", server)
        return rows(kleash.generate(out=tmp_path / "out.jsonl", sampler=sampler, **defaults | settings).out)

    return run


@pytest.fixture
def no_local_sampling(monkeypatch):
    monkeypatch.delattr(LocalSampler, "generate")


def same_weights(network, folder):
    stored = type(network).from_pretrained(folder).state_dict()
    return all(torch.equal(weight, stored[name]) for name, weight in network.state_dict().items())


def adapter_on(base, folder, **options):
    network = fake_vllm.AutoModelForCausalLM.from_pretrained(base)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    peft.get_peft_model(network, config).save_pretrained(folder)
    return str(folder)


@pytest.mark.usefixtures("no_local_sampling")
@pytest.mark.parametrize(("lora_rank", "used", "unused"), [(2, LOAD, RELOAD), (0, RELOAD, LOAD)])
def test_a_run_samples_only_on_the_server_and_leaves_it_as_it_was(
    train, serve, base, lora_rank, used, unused
):
    server = serve()
    result = train(server, lora_rank=lora_rank, temperature=0.7, eval_temperature=0)
    assert max(column(result, "sampler_gap")) < 1e-4
    assert column(result, "kl")[0] < 1e-6 < column(result, "kl")[-1]
    assert server.counts[used] >= 3
    assert not server.counts[unused]
    sent = [value for body in server.bodies(LOAD) for value in body.values()]
    assert len(sent) == len(set(sent))
    assert not server.adapters
    assert same_weights(server.base, base)
    assert not (result.out / "sampler").exists()

    # Greedy replies, and their log-probabilities at the training temperature, need no sampler to predict.
    exact = model()[0]
    first = next(row for row in rows(result.out / "samples.jsonl") if row["step"] == 0)
    ids = tiny.word_tokenizer()(
        first["prompt"] + first["completion"] + " <eos>" * first["finished"]
    ).input_ids
    logprobs = (exact(torch.tensor([ids])).logits[0, 1:-1] / 0.7).log_softmax(-1)
    assert logprobs.argmax(-1).tolist() == ids[2:]
    assert first["reference_logprob"] == pytest.approx(logprobs.max(-1).values.mean().item(), abs=1e-3)


@LONG
@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize(("beta", "steps"), [(1.0, 100), (0.3, 300)])
def test_it_reaches_the_known_optimum(train, serve, tmp_path, staleness, beta, steps):
    prompts, pair = ["a b", "c d", "e f", "b a"], tiny.language_model(initializer_range=0.02)
    reference = log_probabilities(pair[0], prompts)
    best = optimum(reference, table(order_reward, prompts), beta)
    policy = tiny.save(pair, tmp_path / "flat")
    plain = {"normalize_reward": False, "unfinished_penalty": 0, "checkpoint_every": steps}
    sizes = {"beta": beta, "steps": steps, "batch_size": 128, "lr": 1e-3, "max_staleness": staleness}
    result = train(
        serve("--max-model-len", 6, model=policy), policy=policy, prompts=prompts, **plain, **sizes
    )
    after = distance(log_probabilities(result.model, prompts), best)
    print(f"from {distance(reference, best):.3f} to {after:.4f} nats")
    assert distance(reference, best) > 0.15
    assert after < 0.02


@pytest.mark.parametrize("lora_rank", [2, pytest.param(0, marks=LONG)])
def test_a_stale_rollout_is_sampled_during_the_step_before_by_one_version(train, serve, lora_rank):
    server, arrived, update_began = serve(), threading.Event(), threading.Event()

    def hold_step_two(route, body):
        """Of all requests, only those of a rollout are for all of 5 replies to the one prompt."""
        if route == COMPLETE and body["n"] == 5 and next(rollouts) == 2:
            arrived.set()
            assert update_began.wait(60)

    def reward(prompts, completions):
        if len(prompts) == 5:
            assert arrived.wait(60)
            update_began.set()
        return order_reward(prompts, completions)

    server.before, rollouts = hold_step_two, itertools.count(1)
    sizes = {"prompts": ["a b"], "batch_size": 5, "steps": 4, "eval_every": 2}
    result = train(server, reward=reward, max_staleness=1, lora_rank=lora_rank, **sizes)
    assert column(result, "staleness") == [0, 1, 1, 1]
    first, *later = column(result, "sampler_gap")
    assert first < 1e-4 < min(later)


@pytest.mark.parametrize("stop", [(), ("c",), ("a b", "f f", "e d", "d d", " b", "c c"), (" a",)], ids=str)
def test_greedy_replies_end_where_the_local_samplers_do(generate, serve, stop):
    prompts = [*PROMPTS, "a b"]
    expected = generate("local", temperature=0, stop=stop, prompts=prompts)
    assert generate(serve(), temperature=0, stop=stop, prompts=prompts) == expected


def test_a_reply_that_the_server_ends_early_is_continued(generate, serve):
    server = serve()
    server.before = lambda route, body: body.update(stop_token_ids=[1, 2, 3]) if route == COMPLETE else None
    assert generate(server, temperature=0) == generate("local", temperature=0)


@pytest.mark.parametrize("rows_of_output", [16, pytest.param(1036, marks=LONG)])
def test_padding_rows_are_never_sampled(train, serve, tmp_path, rows_of_output):
    policy = tiny.save(model(vocab_size=rows_of_output, seed=3), tmp_path / "padded")
    if rows_of_output > 1024:  # Rows that are left over must be rare, as those of real models are.
        network, tokenizer = model(vocab_size=rows_of_output, seed=3)
        network.lm_head.weight.data[:7] *= 20
        tiny.save((network, tokenizer), policy)
    seen = set()

    def reward(completion_ids):
        seen.update(*completion_ids)
        return list(map(len, completion_ids))

    result = train(serve(model=policy), policy=policy, reward=reward, steps=1, lr=0.0)
    assert seen == set(range(7))
    assert rows_of_output > 1024 or column(result, "sampler_gap")[0] < 1e-4


def test_a_batch_that_would_kill_a_cpu_engine_is_sent_without_seeds(generate, serve):
    server = serve()
    generate(server, prompts=["a b"] * 700, max_new_tokens=1)
    generate(server, prompts=["a b"] * 600, max_new_tokens=1)
    assert [body["seed"] is None for body in server.bodies(COMPLETE) if body["n"] >= 600] == [True, False]


def test_a_stock_server_generates_independent_samples_from_the_whole_distribution(generate, serve):
    server = serve(stock=True, environment={})
    options = {"prompts": ["a b", "c d"] * 330, "max_new_tokens": 1, "temperature": 1.5}
    words = [row["completion"].strip() or "<eos>" for row in generate(server, **options)[::2]]
    exact = (model()[0](torch.tensor([[1, 2]])).logits[0, -1] / 1.5).softmax(-1)
    found = [words.count(word) / len(words) for word in ("<eos>", *tiny.WORDS)]
    assert found == pytest.approx(exact.tolist(), abs=0.08)
    seeds = sorted(body["seed"] for body in server.bodies(COMPLETE))
    assert min(torch.tensor(seeds).diff()) > 1024


@pytest.mark.parametrize("options", [{}, pytest.param({"use_dora": True}, marks=LONG)], ids=str)
def test_an_adapter_folder_is_served_over_its_base(generate, train, serve, base, tmp_path, options):
    policy, server = adapter_on(base, tmp_path / "adapter", **options), serve()
    replies = generate(server, policy=policy, temperature=0)
    assert replies == generate("local", policy=policy, temperature=0) != generate("local", temperature=0)
    assert max(column(train(server, policy=policy, lora_rank=2, steps=2), "sampler_gap")) < 1e-4
    assert bool(server.counts[RELOAD]) == bool(options)
    assert same_weights(server.base, base)


@LONG
def test_an_adapter_that_is_refused_is_sent_as_whole_weights(train, serve, capsys):
    result = train(serve("--max-lora-rank", 1), lora_rank=2, steps=2)
    assert max(column(result, "sampler_gap")) < 1e-4
    assert "greater than max_lora_rank" in capsys.readouterr().err


@pytest.mark.parametrize("lora_rank", [2, pytest.param(0, marks=LONG)])
def test_a_server_that_takes_no_weights_is_refused_before_any_training(train, serve, tmp_path, lora_rank):
    with pytest.raises(kleash.InputError, match="VLLM_SERVER_DEV_MODE=1"):
        train(serve(environment={}), lora_rank=lora_rank, out=tmp_path / "run")
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_a_tied_output_layer_is_renewed_and_given_back(train, serve, tmp_path):
    policy = tiny.save(model(tie_word_embeddings=True), tmp_path / "tied")
    server = serve(model=policy)
    assert max(column(train(server, policy=policy, steps=2), "sampler_gap")) < 1e-4
    assert same_weights(server.base, policy)


def test_another_reference_is_loaded_in_the_policys_place(train, serve, base, no_local_sampling):
    server = serve()
    result = train(server, reference=model(seed=1), lora_rank=2, steps=1)
    assert column(result, "sampler_gap")[0] < 1e-4 < column(result, "kl")[0]
    assert server.counts[RELOAD]
    assert same_weights(server.base, base)


@LONG
def test_a_reference_of_another_architecture_is_sampled_locally(train, serve, capsys):
    train(serve(), reference=tiny.language_model("gpt2"), lora_rank=2, steps=1)
    assert "sampled locally" in capsys.readouterr().err


@pytest.mark.parametrize("lora_rank", [2, pytest.param(0, marks=LONG)])
def test_another_base_is_named_and_left_alone(train, serve, tmp_path, lora_rank):
    other = tiny.save(model(seed=1), tmp_path / "other")
    server = serve(model=other)
    with pytest.raises(kleash.InputError, match=f"another base model than --policy: it serves {other}"):
        train(server, lora_rank=lora_rank)
    assert not server.counts[RELOAD]


@pytest.mark.parametrize("temperature", [0.7, 0.99])
def test_log_probabilities_that_ignore_the_temperature_are_named(train, serve, temperature):
    with pytest.raises(kleash.InputError, match="--logprobs-mode processed_logprobs"):
        train(serve("--logprobs-mode", "raw_logprobs"), temperature=temperature)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        pytest.param({"lora_rank": 2}, "a stale adapter", marks=LONG),
        ({"lora_rank": 2, "lr": 1e-4, "max_staleness": 1}, "a stale adapter"),
        pytest.param({"lora_rank": 0, "lr": 1e-5}, "stale weights", marks=LONG),
    ],
    ids=str,
)
def test_one_missed_update_stops_the_run_however_small_it_is(train, serve, tmp_path, settings, cause):
    server = serve()

    def miss_step_two(route, body):
        if route == LOAD and server.counts[LOAD] == 3:
            server.adapters[body["lora_name"]] = copy.copy([*server.adapters.values()][-1])
            return "Success"
        return "" if route == RELOAD and server.counts[RELOAD] == 2 else None

    server.before = miss_step_two
    message = f"{cause}: it was sent the policy of step 2, but it still samples from the policy of step 1"
    with pytest.raises(kleash.KleashError, match=message):
        train(server, steps=4, out=tmp_path / "run", **settings)
    assert len(rows(tmp_path / "run" / "metrics.jsonl")) == 2
    assert column(train(server, steps=4, out=tmp_path / "run", **settings), "step") == [1, 2, 3, 4]


def test_a_server_that_was_exact_must_stay_so_even_if_it_ignores_seeds(train, serve):
    server = serve()

    def change_the_base_slightly(route, body):
        if route == COMPLETE:
            body["seed"] = server.counts[COMPLETE] * 1000
        if route == LOAD and server.counts[LOAD] == 2:
            server.base.lm_head.weight.data *= 1.02

    server.before = change_the_base_slightly
    with pytest.raises(
        kleash.KleashError, match="step 1, but it did not take that, or its base has been replaced"
    ):
        train(server, lora_rank=2)


@pytest.mark.parametrize(("dtype", "lora_rank"), [("float32", 2), pytest.param("bfloat16", 0, marks=LONG)])
def test_bf16_rounding_passes_the_check(train, serve, dtype, lora_rank):
    result = train(serve("--dtype", "bfloat16"), dtype=dtype, lora_rank=lora_rank, temperature=0.9)
    assert min(column(result, "sampler_gap")) > 1e-3


@LONG
def test_a_prefix_cache_that_is_in_use_is_reset_again(train, serve):
    server, reset = serve(), "/reset_prefix_cache"
    server.before = lambda route, _: (
        {"success": False} if route == reset and server.counts[reset] == 2 else None
    )
    assert max(column(train(server, steps=2), "sampler_gap")) < 1e-4


def _dies(server, route):
    raise ConnectionError


def _engine_dies(server, route):
    raise Failure(503 if route == "/health" else 500, "EngineDeadError")


def _freezes(server, route):
    server.ended.wait()


def _engine_hangs(server, route):
    if route not in ("/health", "/metrics"):
        server.ended.wait()


@pytest.mark.parametrize(
    ("fault", "cause", "staleness", "resumes_on_server"),
    [
        pytest.param(_dies, "has died", 0, False, marks=LONG),
        (_engine_dies, "has died.*EngineDeadError", 1, True),
        pytest.param(_freezes, "has stalled", 1, False, marks=LONG),
        (_engine_hangs, "has stalled", 0, False),
    ],
)
def test_a_lost_server_stops_the_run_and_it_resumes(
    train, serve, tmp_path, monkeypatch, fault, cause, staleness, resumes_on_server
):
    server, run = serve(), {"out": tmp_path / "run", "lora_rank": 2, "steps": 4, "checkpoint_every": 100}

    def fail_after_step_two(route, body):
        if route == LOAD and server.counts[LOAD] == 3:
            clients[0].timeout = 0.3  # Only now, so that no honest answer can be too late for it.
            server.before = lambda route, _: fault(server, route)

    def recorded_client(*arguments):
        clients.append(client.Client(*arguments))
        return clients[-1]

    clients, server.before = [], fail_after_step_two
    monkeypatch.setattr(opening, "Client", recorded_client)
    with pytest.raises(kleash.KleashError, match=cause) as raised:
        train(server, max_staleness=staleness, **run)
    assert not isinstance(raised.value, kleash.InputError)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000002"]
    again = {"server": serve(), "max_staleness": staleness} if resumes_on_server else {"server": "local"}
    result = train(**again, **run)
    assert column(result, "step") == [1, 2, 3, 4]
    assert column(result, "sampler_gap")[2] < 1e-4


def test_a_slow_answer_is_no_stall_while_tokens_are_counted(serve, monkeypatch):
    server, asked_often = serve(), threading.Event()

    def slow(route, body):
        if route == "/metrics":
            server.tokens += 1
            if server.tokens == 6:  # More intervals than the timeout has.
                asked_often.set()
        elif route == "/health":
            assert asked_often.wait(60)

    server.before = slow
    monkeypatch.setattr(client, "_SLOW_ENGINE_STEP", 1)
    connection = client.Client(server.url, timeout=2)
    assert connection.get("/health") == ""
    connection.close()


@LONG
def test_a_resume_gives_a_server_its_own_weights_back_first(train, serve, base, tmp_path, capsys):
    server = serve()
    server.before = lambda route, _: _dies(server, route) if server.counts[RELOAD] > 1 else None
    with pytest.raises(kleash.KleashError):
        train(server, out=tmp_path / "run")
    assert "may still hold this run's weights" in capsys.readouterr().err
    assert not same_weights(server.base, base)
    server.before = lambda route, _: None
    train(server, out=tmp_path / "run")
    assert same_weights(server.base, base)


def test_the_key_and_a_url_that_ends_in_v1_are_taken(generate, serve, monkeypatch):
    server = serve(environment={"VLLM_API_KEY": "sesame"})
    with pytest.raises(kleash.KleashError, match="Put its key in VLLM_API_KEY"):
        generate(server)
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    assert len(generate(f"{server.url}/v1/")) == len(PROMPTS)


@pytest.mark.parametrize(
    ("route", "answer", "message"),
    [
        ("/v1/models", "<html>", "Give --sampler a vLLM's address"),
        ("/v1/models", {"data": [{"id": "m", "max_model_len": 7}]}, "Raise its --max-model-len"),
        (COMPLETE, {"choices": [{"text": "a"}] * 32}, "returns token_ids and logprobs"),
        (COMPLETE, {"choices": [{"token_ids": [], "logprobs": {"token_logprobs": []}}] * 32}, "no token"),
    ],
)
def test_a_server_that_will_not_do_is_explained(generate, serve, tmp_path, route, answer, message):
    server = serve()
    server.before = lambda asked, _: answer if asked == route else None
    with pytest.raises(kleash.KleashError, match=message):
        generate(server, prompts=["a b c d"], max_new_tokens=4)
    assert [path.name for path in Path(tmp_path).iterdir()] == ["base"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"server": "vlm"}, "give local, vllm, or a server's URL"),
        ({"server": "localhost:8000"}, "give local, vllm, or a server's URL"),
        ({"server": "http://localhost:port"}, "give local, vllm, or a server's URL"),
        ({"server": "local", "max_staleness": 1}, "--max-staleness would do nothing"),
        ({"server": "vllm", "max_staleness": 2}, "--max-staleness is 2"),
        (
            {"server": "vllm", "quantize": "4bit"},
            "--quantize (cannot be used with a server|needs bitsandbytes)",
        ),
        ({"server": "vllm", "eval_temperature": 2.5}, "vLLM samples only at 0.01 to 2"),
    ],
)
def test_settings_that_cannot_work_are_refused(train, settings, message):
    with pytest.raises(kleash.InputError, match=message):
        train(**settings)
