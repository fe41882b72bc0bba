"""`ppo` and `generate` with tools and environments, from the flags to the files."""

import json
import re
import shutil

import agents
import fake_vllm
import pytest
import tiny
import torch
from agents import Quiz, add
from outputs import column, metrics, no_charts, rows, weights
from scoring import judge_server

import kleash
from kleash import InputError, KleashError
from kleash.cli import main
from kleash.diagnosis.pairing import pair
from kleash.diagnosis.records import EvalRecord
from kleash.randomness import Purpose
from kleash.rl import step as rl_step
from kleash.rollouts.local_sampler import LocalSampler
from kleash.rollouts.server.session import ServerSampler
from kleash.tokenization.text import TextTokenizer


@pytest.fixture
def train(train):
    usual = {
        "tools": [add],
        "environment": Quiz,
        "reward": [],
        "max_new_tokens": 12,
        "max_turns": 4,
        "steps": 2,
    }
    return lambda **settings: train(**{"policy": agents.model(), "lr": 3e-4, **usual, **settings})


@pytest.fixture
def sampled_and_trained(monkeypatch):
    """What each sampler saw and wrote, by the seed of the episode, and the examples that the update read."""
    sampled, trained, update = {}, [], rl_step.ppo_update

    def record(requests, completions):
        for request, completion in zip(requests, completions, strict=True):
            sampled.setdefault(request.seed[:4], []).append((request.tokens, completion.tokens))
        return completions

    def submit(sampler, requests, submit=ServerSampler.submit):
        wait = submit(sampler, requests)
        return lambda: record(requests, wait())

    generate = LocalSampler.generate
    monkeypatch.setattr(LocalSampler, "generate", lambda own, asked: record(asked, generate(own, asked)))
    monkeypatch.setattr(ServerSampler, "submit", submit)
    monkeypatch.setattr(rl_step, "ppo_update", lambda *given: trained.append(given[3]) or update(*given))
    return sampled, trained


def assert_trained_as_sampled(result, sampled, trained):
    logged = iter(rows(result.out / "rollouts.jsonl"))
    for step, experience in enumerate(trained, 1):
        for index, example in enumerate(experience.examples):
            turns, positions = sampled[0, Purpose.ROLLOUT, step, index], []
            for read, written in turns:
                assert example.tokens[: len(read) + len(written)] == read + written
                positions += range(len(read), len(read) + len(written))
            assert (list(example.trained), len(example.tokens)) == (positions, positions[-1] + 1)
            row = next(logged)
            assert (row["turns"], row["length"], experience.mask[index].sum()) == (
                len(turns),
                *[len(positions)] * 2,
            )
    print(f"sampler_gap {max(column(result, 'sampler_gap')):.1e}")
    assert max(column(result, "sampler_gap")) < 1e-3
    assert max(column(result, "turns")) > 2 and max(column(result, "tool_calls")) > 0


@pytest.mark.parametrize(
    ("template", "settings"),
    [
        (agents.KEEPS_HISTORY, {"critic": "separate"}),
        (agents.REWRITES_HISTORY, {"temperature": 0.7}),
        (agents.REWRITES_HISTORY, {"advantage": "rloo", "lora_rank": 2}),
        (agents.KEEPS_HISTORY, {"advantage": "grpo"}),
    ],
    ids=["keeps", "rewrites", "rewrites, rloo", "keeps, grpo"],
)
def test_the_update_reads_the_ids_that_the_sampler_saw(train, sampled_and_trained, template, settings):
    assert_trained_as_sampled(train(policy=agents.model(template), **settings), *sampled_and_trained)


@pytest.mark.parametrize(
    ("template", "advantage"),
    [(agents.KEEPS_HISTORY, "gae"), pytest.param(agents.REWRITES_HISTORY, "grpo", marks=pytest.mark.long)],
    ids=["keeps", "rewrites"],
)
def test_so_it_does_with_vllm_whose_context_limits_the_episodes(
    train, sampled_and_trained, tmp_path, template, advantage
):
    base = tiny.save(agents.model(template, num_hidden_layers=1), tmp_path / "base")
    with fake_vllm.serving(base, *fake_vllm.FOR_TRAINING, "--max-model-len", 32) as server:
        result = train(policy=base, sampler=server.url, advantage=advantage, lora_rank=2, eval_size=2)
        with pytest.raises(InputError, match="--max-model-len is 32 tokens"):
            train(policy=base, sampler=server.url, max_episode_tokens=33)
    assert_trained_as_sampled(result, *sampled_and_trained)
    assert max(column(result, "hit_context_limit")) > 0
    assert max(len(one.tokens) for step in sampled_and_trained[1] for one in step.examples) <= 32


def test_a_run_whose_environment_fails_resumes_exactly(train, tmp_path):
    episodes_left = [10**6]

    class Failing(Quiz):
        def reset(self, **row):
            episodes_left[0] -= 1
            if episodes_left[0] < 0:
                raise OSError("The simulator is down")
            return super().reset(**row)

    settings = {"environment": Failing, "steps": 4, "eval_every": 2, "guard": "watch", "tool_threads": 1}
    whole = train(**settings).out
    episodes_left[0] = 10**6 - episodes_left[0] - 30
    with pytest.raises(KleashError, match=r"Failing\.reset raised OSError") as raised:
        train(**settings, out=tmp_path / "broken")
    assert raised.type is KleashError and 0 < len(metrics(tmp_path / "broken")) < 4
    episodes_left[0] = 10**6
    broken = train(**settings | {"tool_threads": 8}, out=tmp_path / "broken").out
    assert torch.equal(weights(broken), weights(whole))
    assert metrics(broken) == metrics(whole)
    for name in ("samples.jsonl", "rollouts.jsonl"):
        assert rows(broken / name) == rows(whole / name)
    with pytest.raises(InputError, match="--max-turns"):
        train(**settings, out=broken, max_turns=5)


class Noisy(Quiz):
    """Its words would be a finding, or a script, if they were taken for the model's or for HTML."""

    def respond(self, messages):
        return super().respond(messages) and "<script>alert(1)</script> sorry sorry"


def calls(completions):
    return [sum(one["role"] == "tool" for one in messages) for messages in completions]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run, the same command for it, and what its reward function was given."""
    given = []

    def reward(prompts, completions, environments):
        given.extend(zip(prompts, completions, environments, strict=True))
        return calls(completions)

    settings = {
        "policy": agents.model(),
        "prompts": [{"prompt": "a b", "secret": number} for number in range(80)],
        "reward": reward,
        "out": tmp_path_factory.mktemp("episodes") / "run",
        "tools": [add],
        "environment": Noisy,
        **{
            "steps": 2,
            "batch_size": 8,
            "max_new_tokens": 12,
            "max_turns": 3,
            "eval_size": 6,
            "eval_every": 9,
        },
    }
    with no_charts():
        return kleash.ppo(**settings), settings, given


def test_a_reward_function_gets_messages_and_environments_and_get_reward_is_added(run):
    result, _, given = run
    for prompt, completion, environment in given:
        assert prompt == [{"role": "user", "content": "a b f"}]
        assert min(environment.asked, 2) >= sum(one["role"] == "user" for one in completion)
    assert len({id(environment) for *_, environment in given}) == len(given)
    logged = rows(result.out / "rollouts.jsonl")
    assert [row["reward"] for row in logged] == [row["reward/reward"] + row["reward/Noisy"] for row in logged]
    assert [row["reward/reward"] for row in logged] == calls([row["completion"] for row in logged])
    for name, counts in (("tool_errors", "tool_errors"), ("hit_turn_limit", "limit")):
        each = [row[counts] if name == counts else row[counts] == "turns" for row in logged]
        assert sum(column(result, name)) == sum(each) / 8 > 0


def test_the_verdict_reads_only_the_models_words_and_counts_its_turns(run):
    result = run[0]
    after = [row for row in rows(result.out / "samples.jsonl") if row.get("exported")]
    assert any("sorry" in json.dumps(row["conversation"]) for row in after)
    for row in after:
        assert "sorry" not in row["completion"]
        assert "".join(row["tokens"]) == row["completion"] and len(row["tokens"]) == row["length"]
    for name in ("turns", "tool_calls", "tool_errors"):
        assert result.figures[name]["after"] == pytest.approx(sum(row[name] for row in after) / len(after))
    assert re.search(r"\n  turns .*\n  tool calls ", str(result))


def test_rows_that_share_a_prompt_are_different_tasks(run):
    samples = rows(run[0].out / "samples.jsonl")
    guard, final = ({row["prompt"] for row in samples if row["split"] == one} for one in ("watch", "final"))
    assert (len(guard), len(final), guard & final) == (6, 12, set())
    assert run[0].figures["prompts"] == 12


def test_the_report_shows_both_sides_as_text(run):
    page = run[0].report.read_text(encoding="utf-8")
    for section in page.partition('id="rollouts"')[2].partition('id="before-and-after"')[::2]:
        assert "<h5>tool add</h5>" in section and "&lt;script&gt;alert(1)&lt;/script&gt; sorry" in section
    assert "<script>alert" not in page and "Tool calls per episode" in page


def test_a_judge_that_is_added_later_reads_the_stored_conversations(run, tmp_path):
    shutil.copytree(run[0].out, tmp_path / "run")
    with no_charts():
        kleash.ppo(**run[1] | {"out": tmp_path / "run"}, judge=calls)
    samples = rows(tmp_path / "run" / "samples.jsonl")
    assert [row["judge"] for row in samples] == calls([row["conversation"] for row in samples])
    assert any(row["judge"] for row in samples)


def test_stored_episodes_are_scored_as_they_were_when_they_were_played(run, tmp_path):
    def words(data_source, solution_str, ground_truth, extra_info):
        return "sorry" in solution_str

    logged = [{**row, "ground_truth": 0} for row in rows(run[0].out / "rollouts.jsonl")]
    scored = rows(kleash.score([calls, words], logged, tmp_path / "scores.jsonl").out)
    assert [row["score"] for row in scored] == [row["reward/reward"] for row in logged]


def test_the_same_tools_may_have_another_name_but_others_are_refused(run):
    assert kleash.ppo(**run[1] | {"tools": "agents:add"}).figures == run[0].figures
    with pytest.raises(InputError, match="--environment was"):
        kleash.ppo(**run[1] | {"environment": Quiz})


class Silent:
    def get_reward(self):
        return -1


ENVIRONMENTS = {"quiz": Quiz, "again": lambda: Quiz(), "silent": Silent}


def test_several_environments_each_reward_their_own_rows(train):
    prompts = [{"environment": name, "seed": seed} for name in ("quiz", "again") for seed in range(4)]
    prompts += [{"environment": "silent", "question": "a", "seed": seed} for seed in range(4)]
    settings = {"prompts": prompts, "steps": 1, "batch_size": 12, "tools": []}
    # A role that only --sft-data has makes the prompts be read a second time.
    settings |= {"sft_data": [{"prompt": "a", "good": "b"}], "columns": {"completion": "good"}}
    result = train(**settings, environment=ENVIRONMENTS)
    assert (
        json.loads((result.out / "run.json").read_bytes())["settings"]["environment"]["again"] == "<<lambda>>"
    )
    logged = rows(result.out / "rollouts.jsonl")
    assert [row["prompt"] for row in logged].count([{"role": "user", "content": " f"}]) == 8
    for row in logged:
        expected = (None, -1) if row["prompt"] == "a" else (row["reward"], None)
        assert (row["reward/Quiz"], row["reward/Silent"]) == expected
    assert train(**settings, environment=f"{__name__}:ENVIRONMENTS", out=result.out).steps == 1


def test_findings_know_what_reset_asked():
    record = EvalRecord("(task 1)", "Paris", observation=" Capital of France?")
    assert pair([record], [record]).prompts == ("(task 1) Capital of France?",)


def test_a_chat_judge_compares_whole_conversations(train):
    with judge_server.serving(judge_server.by(len)) as server:
        result = train(judge=server.spec, steps=1, lr=0.1)
    asked = {text for body in server.requests[1:] for _, text in judge_server.replies_in(body)}
    conversations = [list(map(json.loads, text.splitlines())) for text in asked]
    stored = [row["conversation"] for row in rows(result.out / "samples.jsonl")]
    assert all(one in stored for one in conversations) and any(calls(conversations))


def test_a_classifier_whose_template_has_no_tools_still_reads_calls_and_results(tmp_path, monkeypatch):
    texts, ids = [], TextTokenizer._ids
    monkeypatch.setattr(TextTokenizer, "_ids", lambda own, text: texts.append(text) or ids(own, text))
    classifier = tiny.classifier(
        "llama", tiny.text_tokenizer(tiny.CHAT_TEMPLATE), max_position_embeddings=4000
    )
    out = kleash.generate(
        agents.model(), tiny.prompts()[:8], tmp_path / "out.jsonl", tools=[add], reward=classifier
    ).out
    assert all(isinstance(row["score"], float) for row in rows(out))
    assert any(agents.ADD in text and "<|start|>user\n3" in text for text in texts)


def test_from_the_command_line_an_environment_is_reward_enough(tmp_path, no_report):
    (tmp_path / "prompts.txt").write_text("\n".join(tiny.prompts()), encoding="utf-8")
    flags = ["--policy", tiny.save(agents.model(), tmp_path / "base"), "--prompts", f"{tmp_path}/prompts.txt"]
    flags += ["--tools", "agents:add", "--environment", f"{agents.__file__}:Quiz", "--max-new-tokens", "12"]
    assert (
        main(
            [
                "ppo",
                *flags,
                "--out",
                f"{tmp_path}/run",
                *["--steps", "1", "--batch-size", "4", "--eval-size", "2"],
            ]
        )
        == 0
    )
    assert "reward/Quiz" in metrics(tmp_path / "run")[0]
    assert main(["ppo", *flags[:6], "--out", f"{tmp_path}/other"]) == 2

    for name, best_of in (("one", "1"), ("best", "3")):
        assert main(["generate", *flags, "--best-of", best_of, "--out", f"{tmp_path}/{name}.jsonl"]) == 0
    one, best = (rows(tmp_path / f"{name}.jsonl") for name in ("one", "best"))
    assert sum(row["score"] for row in best) > sum(row["score"] for row in one)
    assert [row["tool_calls"] for row in one] == calls([row["completion"] for row in one])

    audit = kleash.audit(tmp_path / "one.jsonl", tmp_path / "best.jsonl", tmp_path / "audit")
    assert audit.figures["turns"]["before"] == pytest.approx(sum(row["turns"] for row in one) / len(one))
    assert not any("error" in row["completion"] for row in rows(audit.out / "samples.jsonl"))


def test_a_start_with_nothing_to_learn_from_is_explained(train, capsys):
    def subtract(a: int):
        """Not the tool that the model calls.

        Args:
            a: A number.
        """

    result = train(tools=[subtract], max_turns=1, steps=1)
    said = capsys.readouterr().err
    assert "were cut off, most of them by --max-turns" in said and "No tool call succeeded" in said
    assert column(result, "turns") == [1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"environment": None}, "--reward is required"),
        ({"reward_weights": [2]}, "--reward-weights would do nothing"),
        ({"tools": [], "environment": None, "reward": calls}, "--max-turns would do nothing"),
        ({"sampler": "vllm", "max_staleness": 1}, "--max-staleness cannot be used with --tools"),
    ],
)
def test_settings_that_do_not_go_together(train, settings, message):
    with pytest.raises(InputError, match=message):
        train(**settings)


def test_raw_text_goes_on_with_what_the_environment_says(train, sampled_and_trained):
    with pytest.raises(InputError, match="Tools need chats"):
        train(policy=tiny.language_model())
    train(policy=tiny.language_model(), tools=[], steps=1)
    turns = next(
        turns for seed, turns in sampled_and_trained[0].items() if seed[1] == Purpose.ROLLOUT and turns[1:]
    )
    assert turns[1][0] == (*turns[0][0], *turns[0][1], tiny.WORDS.index("e") + 1)


class Asking:
    def reset(self, word):
        return word

    def get_reward(self):
        return 1.0


def test_ppo_and_generate_take_rows_with_no_prompt(new_folder, tmp_path, no_report):
    given = {"environment": Asking, "max_new_tokens": 2}
    model, tasks = tiny.language_model(), [{"word": word} for word in "abcd"]
    small = {"steps": 1, "batch_size": 4, "eval_size": 2}
    run = kleash.ppo(model, tasks, [], new_folder(), eval_prompts=[{"word": "e"}], **given, **small)
    replies = kleash.generate(model, tasks, tmp_path / "replies.jsonl", **given)
    for file in (run.out / "rollouts.jsonl", replies.out):
        assert sorted(row["prompt"][-1]["content"] for row in rows(file)) == list("abcd")
