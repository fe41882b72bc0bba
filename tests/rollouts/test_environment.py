"""Tools and environments against a scripted policy: TRL's conventions, failures, limits and concurrency."""

import asyncio
import json
import sqlite3
import sys
import threading
import time
from functools import partial

import agents
import pytest
from agents import ADD, add

from kleash import InputError
from kleash.data.reader import read_prompts
from kleash.data.records import Prompt
from kleash.rollouts import workers
from kleash.rollouts.environment import Environment
from kleash.settings.inference import GenerateSettings
from kleash.settings.shared import Acting

TOKENIZER = agents.chat_tokenizer(agents.chatml())
END = "<|im_end|>"
# Only a test that has failed waits this long.
PATIENCE = 60


def calling(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play(*turns, **settings):
    return agents.play(TOKENIZER, [turn + END for turn in turns], **settings)


def results(episode):
    return [one["content"] for one in episode.reply.turns if one["role"] == "tool"]


def as_tool(function):
    function.__doc__ = "A tool."
    return function


class Counter:
    """As written for TRL."""

    def reset(self, start, **row):
        self.count, self.row = start, row
        return f" Start at {start}."

    def increment(self, step: int) -> int:
        """Count up.

        Args:
            step: How far.
        """
        self.count += step
        return self.count

    def _secret(self):
        return "hidden"

    @property
    def unread(self):
        raise AssertionError

    async def get_reward(self):
        return self.count / 2


def test_each_episode_has_its_own_instance_reset_with_its_row():
    prompts = [Prompt("Count.", columns={"start": start, "tag": "x"}) for start in (0, 10)]
    turn = "So: " + calling("increment", step=1) + calling("increment", step=3) + ADD
    first, second = play(turn, "Done.", prompts=prompts, tools=[add], environment=Counter)
    assert (results(first), results(second)) == (["1", "4", "3"], ["11", "14", "3"])
    reply = second.reply
    assert (reply.prompt.text, reply.episode.instance.row) == (
        "Count. Start at 10.",
        {"prompt": "Count.", "tag": "x"},
    )
    assert TOKENIZER.pretrained.decode(second.turns[0][0]).startswith(
        "Tools: add increment\n<|im_start|>user\nCount. Start at 10.<"
    )
    assert reply.turns[0]["content"] == "So:"
    assert reply.turns[0]["tool_calls"][0] == {
        "type": "function",
        "function": {"name": "increment", "arguments": {"step": 1}},
    }
    assert reply.turns[1] == {"role": "tool", "name": "increment", "content": "11"}
    assert (reply.text, reply.episode.reward, second.finished) == (turn + "\n\nDone.", 7, True)
    assert reply.episode.counts == {"turns": 2, "tool_calls": 3, "tool_errors": 0, "limit": None}
    assert reply.token_ids == second.example.tokens[len(second.turns[0][0]) :]


@pytest.mark.parametrize("name", ["reset", "get_reward", "_secret", "unread", "__init__", "nothing"])
def test_the_model_can_call_nothing_but_tools(name):
    (episode,) = play(calling(name), "", prompts=[Prompt("?", columns={"start": 0})], environment=Counter)
    assert results(episode) == [str({"error": f"Tool {name} not found."})]


class Insistent:
    def respond(self, messages):
        return "More"


def test_with_a_dictionary_each_row_names_its_class_and_sees_only_its_tools():
    rows = [{"environment": "count", "start": 4}, {"environment": "talk", "start": None}]
    counting, talking = play(
        calling("increment", step=2),
        "Done.",
        prompts=[Prompt("Go.", columns=row) for row in rows],
        tools=[add],
        environment={"count": Counter, "talk": lambda: Insistent()},
        max_turns=3,
    )
    headers = [TOKENIZER.pretrained.decode(one.turns[0][0]).partition("\n")[0] for one in (counting, talking)]
    assert headers == ["Tools: add increment", "Tools: add"]
    assert (results(counting), results(talking)) == (["6"], [str({"error": "Tool increment not found."})])
    assert [one.reply.episode.limit for one in (counting, talking)] == [None, "turns"]
    assert [one.reply.episode.reward for one in (counting, talking)] == [3, None]
    assert counting.reply.episode.instance.row == {"prompt": "Go."}


def tasks(rows, skip_bad_rows=False, **settings):
    settings = GenerateSettings("model", rows, "out.jsonl", **settings)
    prompts = read_prompts(rows, settings, has_environment=settings.environment is not None).records
    return Environment(settings, TOKENIZER).tasks.from_rows(prompts, skip_bad_rows=skip_bad_rows)[0]


@pytest.mark.parametrize(
    "row",
    [{}, {"a": 1, "b": 2}, {"prompt": None}, {"prompt": ""}, {"prompt": [{"role": "user", "content": ""}]}],
)
def test_reset_may_give_the_whole_prompt(row):
    (episode,) = play("Hi", prompts=tasks([{**row, "start": 7}], environment=Counter), environment=Counter)
    assert episode.reply.prompt.messages == ({"role": "user", "content": " Start at 7."},)
    with pytest.raises(InputError, match="row 1: it has no prompt, and Insistent has no reset"):
        tasks([{**row, "start": 7}], environment=Insistent)


def test_reset_gets_the_columns_that_made_the_prompt(capsys):
    asking = environment_with(reset=lambda self, question, system: f"Solve {question}")
    rows = [{"question": "1+1", "system": "Be brief."}]
    for columns, expected in (({}, "1+1Solve 1+1"), ({"prompt": ""}, "Solve 1+1")):
        (episode,) = play("2", prompts=tasks(rows, environment=asking, columns=columns), environment=asking)
        assert [one["content"] for one in episode.reply.prompt.messages] == ["Be brief.", expected]
        assert ("--columns prompt=" in capsys.readouterr().err) == (not columns)


def test_only_what_can_change_an_episode_makes_another_task():
    rows = [{"prompt": "Go.", "id": i, "secret": i % 2, "environment": "ab"[i // 4]} for i in range(8)]
    guessing = environment_with(reset=lambda self, secret: None)
    for environment, count in (
        (Counter, 8),
        (guessing, 2),
        (Insistent, 1),
        ({"a": guessing, "b": Insistent}, 3),
    ):
        found = tasks(rows, environment=environment)
        assert len({one.key for one in found}) == len({one.title for one in found}) == count
    assert len(tasks(rows, skip_bad_rows=True, environment={"a": Counter})) == 4


def test_a_result_is_shown_whole_or_not_at_all():
    class Broken:
        def __str__(self):
            raise RuntimeError("Closed")

    posts = [{"type": "post", "text": "Hi", "author": "Bo"}]
    blocks = [{"type": "text", "text": "One"}, {"type": "text", "text": "\ud800"}]
    given = [posts, blocks, [*blocks, {"type": "image", "image": object()}], Broken()]

    def fetch():
        return given.pop(0)

    (episode,) = play(calling("fetch") * 4, "", tools=[as_tool(fetch)])
    assert results(episode) == [
        str(posts),
        "One?",
        str({"error": "The result holds an image, and only text can be shown."}),
        str({"error": "The result cannot be shown: RuntimeError: Closed"}),
    ]


def test_the_fingerprint_covers_a_factorys_arguments():
    class Game(Insistent):
        def __init__(self, level):
            self.level = level

    found = [Environment(Acting(environment=partial(Game, n)), TOKENIZER).fingerprint for n in (1, 1, 2)]
    assert found[0] == found[1] != found[2]


def test_respond_plays_the_user_after_each_turn_with_no_call():
    seen = []

    class User:
        def respond(self, messages):
            seen.append([one["role"][0] for one in messages])
            messages[-1]["content"] = "changed"
            return {1: "", 2: {"role": "system", "content": "Hurry."}}.get(len(seen))

    (episode,) = play("One", ADD, "Two", "Three", tools=[add], environment=User)
    assert ["".join(roles) for roles in seen] == ["ua", "uauata", "uauatasa"]
    assert [one["content"] for one in episode.reply.turns] == ["One", "", "", "3", "Two", "Hurry.", "Three"]


def test_a_tool_that_fails_gives_the_model_an_error(capsys):
    stopped, released = threading.Event(), threading.Event()

    def raises():
        raise ValueError("No. " * 10_000)

    def exits():
        sys.exit(0)

    def floods():
        return "x" * 101

    def overflows():
        return 10**10_000

    def waits():
        released.wait(PATIENCE)

    def spins():
        try:
            while not released.is_set():
                pass
        finally:
            stopped.set()

    async def sleeps():
        await asyncio.sleep(PATIENCE)

    tools = [raises, exits, floods, overflows, waits, spins, sleeps]
    turn = "".join(calling(tool.__name__) for tool in tools) + calling("add", a=1) + ADD
    settings = {"tool_timeout": 0.5, "max_tool_tokens": 100, "max_new_tokens": 900}
    (episode,) = play(turn, "Oh.", tools=[*map(as_tool, tools), add], **settings)
    assert stopped.wait(PATIENCE)
    released.set()
    *errors, last = results(episode)
    expected = [
        "No. No.",
        "SystemExit",
        "limit of 100 tokens",
        "cannot be shown",
        *["within 0.5 seconds"] * 3,
        "'b'",
    ]
    assert [words for error, words in zip(errors, expected, strict=True) if words not in error] == []
    assert all(error.startswith("{'error': ") and len(error) < 200 for error in errors)
    assert (last, episode.finished, episode.reply.episode.tool_errors) == ("3", True, 8)
    assert capsys.readouterr().err.count("The tool raises failed") == 1


def test_an_async_tool_that_blocks_its_loop_does_not_spoil_later_calls(monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_TO_ANSWER", 0.01)
    released = threading.Event()

    async def blocks():
        released.wait(PATIENCE)

    async def works():
        return "Fine"

    (episode,) = play(
        calling("blocks") + calling("works"), "", tools=[as_tool(blocks), as_tool(works)], tool_timeout=0.5
    )
    released.set()
    assert ["did not finish" in results(episode)[0], results(episode)[1]] == [True, "Fine"]


def test_episodes_run_concurrently():
    """Each call returns only once all six are under way."""
    threads, tasks = threading.Barrier(6, timeout=PATIENCE), asyncio.Barrier(6)

    def meet():
        return threads.wait()

    async def meet_async():
        return await tasks.wait()

    class User:
        def respond(self, messages):
            threads.wait()

    tools = [as_tool(meet), as_tool(meet_async)]
    episodes = play(
        calling("meet") + calling("meet_async"), "", prompts="abcdef", tools=tools, environment=User
    )
    assert [sorted(each) for each in zip(*map(results, episodes), strict=True)] == [list("012345")] * 2


@pytest.mark.parametrize("threads", [0, 2])
def test_tool_threads_limit_the_calls_at_once_and_an_instance_stays_on_one_thread(threads):
    running, counts, places = set(), [], set()

    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def query(self) -> int:
            """Ask."""
            running.add(self)
            time.sleep(0.005)
            counts.append(len(running))
            places.add(threading.current_thread())
            running.remove(self)
            return self.connection.execute("select 7").fetchone()[0]

        def get_reward(self):
            self.connection.close()

    episodes = play(calling("query"), "", prompts="abcdef", environment=Database, tool_threads=threads)
    assert list(map(results, episodes)) == [["7"]] * 6
    assert max(counts) <= max(threads, 1)
    assert (places == {threading.current_thread()}) == (threads == 0)
    for thread in places - {threading.current_thread()}:
        thread.join(PATIENCE)
        assert not thread.is_alive()


_ASKED = len(TOKENIZER.prompt(Prompt("Query")))


@pytest.mark.parametrize(
    ("turns", "settings", "count", "calls", "limit"),
    [
        ([ADD], {"tools": [add]}, 8, 7, "turns"),
        ([ADD, ADD, "3"], {"tools": [add], "max_turns": 3}, 3, 2, None),
        (["Hi"], {"environment": Insistent, "max_turns": 2}, 2, 0, "turns"),
        ([ADD, ADD + "and on"], {"tools": [add], "max_new_tokens": len(ADD) + 1}, 2, 1, "length"),
        # A turn is 3 tokens here, and 24 stand between two.
        (["Hi"], {"environment": Insistent, "max_episode_tokens": _ASKED + 27}, 1, 0, "context"),
        (["Hi"], {"environment": Insistent, "max_episode_tokens": _ASKED + 29}, 2, 0, "context"),
    ],
)
def test_a_limit_ends_an_episode_as_unfinished(turns, settings, count, calls, limit):
    (episode,) = play(*turns, **settings)
    assert episode.reply.episode.counts == {
        "turns": count,
        "tool_calls": calls,
        "tool_errors": 0,
        "limit": limit,
    }
    assert (episode.finished, episode.reply.turns[-1]["role"]) == (limit is None, "assistant")
    assert len(episode.example.tokens) <= settings.get("max_episode_tokens", TOKENIZER.context)


def environment_with(**methods):
    return type("Game", (), methods)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [lambda: 1]}, "cannot be described to the model as a tool.*docstring"),
        ({"tools": [add, add]}, "Two tools are named add"),
        ({"tools": [Counter]}, "Counter is a class. Pass it as --environment"),
        ({"tools": ["tools.py"]}, "Give a function: file.py:function"),
        ({"tools": ["no_such_module:add"]}, "there is no module no_such_module"),
        ({"environment": f"{agents.__file__}:Quizz"}, 'has no class "Quizz". Did you mean Quiz'),
        ({"environment": Counter()}, "Give a class"),
        ({"environment": {}}, "a dictionary from names to classes"),
        ({"environment": {"count": Counter}}, '"environment" is missing. Give each row one of: "count"'),
        ({"environment": add}, "a function with no arguments that returns an instance"),
        ({"environment": environment_with()}, "would do nothing"),
        ({"environment": Counter}, "Counter.reset raised TypeError.*'start'.* in an episode of \"Query\""),
        ({"environment": environment_with(reset=lambda self: 7)}, "Game.reset returned 7"),
        ({"environment": environment_with(reset=lambda self: "x" * 4000)}, "leaves no room in 4000 tokens"),
        (
            {"environment": environment_with(respond=lambda self, _: 1 / 0)},
            r"ZeroDivisionError.*test_environment.py, line",
        ),
        (
            {"environment": environment_with(respond=lambda self, _: {"text": "?"})},
            "Return a string, None, or a message",
        ),
        ({"environment": Insistent, "tool_timeout": 5}, "--tool-timeout would do nothing"),
        ({"environment": Insistent, "max_episode_tokens": 4001}, "context is 4000 tokens"),
        (
            {"environment": environment_with(reset=lambda self: None), "max_turns": 2},
            "neither tools nor respond",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_is_explained(settings, message):
    with pytest.raises(InputError, match=message):
        play("Hi", **settings)


def test_a_template_with_no_place_for_tools_is_refused():
    with pytest.raises(InputError, match="drops tool definitions"):
        agents.play(
            agents.chat_tokenizer(agents.chatml().replace("if tools", "if false")), [END], tools=[add]
        )
