import json
from statistics import fmean

import pytest
import tiny
from labelling.pair_files import make_file, make_pair, person
from outputs import rows

import kleash
from kleash import InputError, KleashError
from kleash.data.records import Prompt


def size(completions):
    return [len(text) for text in completions]


def test_score_keeps_each_row_and_their_order(tmp_path):
    data = [{"id": i, "prompt": "Q", "completion": "x" * (i % 7), "note": {"a": [1]}} for i in range(300)]
    result = kleash.score(size, data, tmp_path / "out.jsonl")
    assert rows(result.out) == [{**row, "score": row["id"] % 7} for row in data]
    assert (result.rows, result.mean, result.accuracy) == (
        300,
        pytest.approx(fmean(i % 7 for i in range(300))),
        None,
    )


def test_score_of_pairs_follows_the_winner_and_keeps_rows_unfit_for_training(tmp_path):
    (tmp_path / "pairs.csv").write_text(
        "prompt,reply_a,reply_b,winner\nQ,abc,a,A\nQ,abcd,ab,B\nQ,a,a,A\nQ,a,abc,tie\nQ,a,b,C\n",
        encoding="utf-8",
    )
    with pytest.raises(InputError, match=r"row 6.*--skip-bad-rows"):
        kleash.score(size, tmp_path / "pairs.csv", tmp_path / "out.json")
    result = kleash.score(size, tmp_path / "pairs.csv", tmp_path / "out.json", skip_bad_rows=True)
    scored = json.loads(result.out.read_text(encoding="utf-8"))
    assert [(row["chosen_score"], row["rejected_score"]) for row in scored] == [
        (3, 1),
        (2, 4),
        (1, 1),
        (1, 3),
        (None, None),
    ]
    assert result.accuracy == 0.5


def test_score_of_a_ranked_list_gives_every_reply(tmp_path):
    data = [{"prompt": "Q", "responses": ["a", "abc", "ab"], "scores": [3, 2, 1]}]
    (row,) = rows(kleash.score([size, size], data, tmp_path / "out.jsonl", reward_weights=[1, 9]).out)
    assert {one["completion"]: one["score"] for one in row["scored_replies"]} == {
        "a": 10,
        "abc": 30,
        "ab": 20,
    }
    assert row["scores"] == [3, 2, 1]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("command", ["score", "generate"])
def test_half_a_file_never_takes_the_final_name(tmp_path, command, failure):
    out, calls = tmp_path / "out.jsonl", []
    out.write_text("earlier\n", encoding="utf-8")

    def reward(completions):
        calls.append(len(completions))
        if len(calls) > 1:
            raise failure
        return size(completions)

    data = [{"prompt": "a b", "completion": " c"}] * 300
    with pytest.raises((KeyboardInterrupt, KleashError)):
        if command == "score":
            kleash.score(reward, data, out)
        else:
            kleash.generate(tiny.language_model(), data, out, reward=reward, max_new_tokens=2)
    assert calls[0] < 300
    assert [path.read_text(encoding="utf-8") for path in tmp_path.iterdir()] == ["earlier\n"]


def test_unsuitable_files_are_refused_and_the_input_is_never_overwritten(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text('{"prompt": "a", "completion": "b"}\n', encoding="utf-8")
    for out, message in [
        (data, "input itself"),
        (tmp_path, "is a folder"),
        (tmp_path / "o.csv", "o.jsonl"),
        (data / "o.jsonl", "not a writable"),
    ]:
        with pytest.raises(InputError, match=message):
            kleash.score(size, data, out)
    with pytest.raises(InputError, match="no reply to score"):
        kleash.score(size, ["only a prompt"], tmp_path / "out.jsonl")
    with pytest.raises(InputError, match="need a --reward"):
        kleash.generate(tiny.language_model(), ["a"], tmp_path / "out.jsonl", best_of=2)


@pytest.fixture
def generate(tmp_path):
    def run(prompts, **settings):
        return rows(
            kleash.generate(
                tiny.language_model(), prompts, tmp_path / "out.jsonl", **{"max_new_tokens": 4, **settings}
            ).out
        )

    return run


def test_generate_keeps_order_and_depends_on_the_seed_alone(generate):
    prompts = [prompt + " a" * (index % 9) for index, prompt in enumerate(tiny.prompts(4))]
    replies = generate(prompts)
    assert [row["prompt"] for row in replies] == prompts
    assert replies == generate(prompts, micro_batch_tokens=16)
    assert replies[:5] == generate(prompts[:5])
    for change in ({"seed": 1}, {"temperature": 0.3}, {"stop": "c"}, {"max_new_tokens": 9}):
        assert generate(prompts[:20], **change) != replies[:20]


def test_best_of_keeps_the_highest_scored_of_the_same_samples(generate):
    plain = generate([prompt for prompt in tiny.prompts() for _ in range(5)])
    best = generate(tiny.prompts(), best_of=5, reward=size)
    expected = [max((row["completion"] for row in plain[i : i + 5]), key=len) for i in range(0, 150, 5)]
    assert [(row["completion"], row["score"]) for row in best] == [(text, len(text)) for text in expected]


@pytest.mark.parametrize(
    "more",
    [
        {"answer": "7"},
        {"completion": " old", "score": 3},
        {"chosen": " a", "rejected": " b"},
        {"output_1": " a", "output_2": " b", "label": 1},
        {"response": " old", "label": 0},
        {"responses": [" a", " b"], "scores": [1, 2]},
    ],
    ids=str,
)
def test_generated_replies_read_back_as_those_replies_with_their_columns(generate, tmp_path, more):
    (row,) = generate([{"prompt": "a b", "topic": "x", **more}], seed=1)
    seen = {}
    kleash.score(
        lambda **given: (seen.update(given), [0])[1], tmp_path / "out.jsonl", tmp_path / "scored.jsonl"
    )
    assert (seen["completions"], seen["topic"], seen.get("answer")) == (
        [row["completion"]],
        ["x"],
        ["7"] if "answer" in more else None,
    )
    assert "score" not in row


def test_a_prompt_too_long_stops_generate_before_any_work_or_is_counted(generate, capsys):
    prompts = ["a b", "a " * 200]
    with pytest.raises(InputError, match="row 2"):
        generate(prompts)
    assert len(generate(prompts, skip_bad_rows=True)) == 1
    assert "Skipped 1" in capsys.readouterr().err


def test_a_generator_longer_than_the_sample_of_its_layout_loses_no_row(tmp_path):
    data = ({"prompt": "Q", "completion": "x" * (i % 7)} for i in range(1100))
    result = kleash.score(size, data, tmp_path / "out.jsonl")
    assert [row["score"] for row in rows(result.out)] == [i % 7 for i in range(1100)]


def test_a_label_file_gives_its_prompts_and_their_columns_but_none_of_its_own(tmp_path):
    prompt = Prompt("a b", columns={"topic": "film", "format": "essay"})
    file = make_file(tmp_path, [make_pair(0, person("x", "a"), prompt=prompt)])
    result = kleash.generate(tiny.language_model(), file.path, tmp_path / "out.jsonl", max_new_tokens=4)
    (row,) = rows(result.out)
    assert row.keys() == {"prompt", "completion", "finished", "topic", "format"}
    assert (row["prompt"], row["format"]) == ("a b", "essay")
