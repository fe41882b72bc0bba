"""Write word problems, and demonstrations of solving them, to the folder `calculator`."""

import json
import random
from pathlib import Path

from task import calculate
from transformers.utils import get_json_schema

PROBLEMS = {
    "A box holds {a} pens. How many are in {b} boxes?": "{a}*{b}",
    "Ann has {n} stamps and loses {a}. How many are left?": "{n}-{a}",
    "Of {a} crates of {b} eggs, {c} eggs break. How many are whole?": "{a}*{b}-{c}",
    "A seat costs {a}. What do {b} men and {c} women pay?": "{a}*({b}+{c})",
    "Bo has {n} coins and earns {a} a day for {b} days. How many now?": "{n}+{a}*{b}",
    "After {a} sold and {b} bought, a shop has {n} hats. How many at first?": "{n}+{a}-{b}",
}
SIZES = {"demonstrations": 80, "train": 400, "eval": 200}


def problems(count: int, rng: random.Random) -> list[tuple[str, str]]:
    """Distinct questions, each with the expression that solves it."""
    found: dict[str, str] = {}
    while len(found) < count:
        question, expression = rng.choice(list(PROBLEMS.items()))
        numbers = {name: rng.randint(12, 99) for name in "abc"} | {"n": rng.randint(200, 999)}
        found[question.format(**numbers)] = expression.format(**numbers)
    return list(found.items())


def prompt(question: str, expression: str) -> dict:
    return {"prompt": [{"role": "user", "content": question}], "answer": int(calculate(expression))}


def demonstration(question: str, expression: str, uses_tool: bool) -> dict:
    result = calculate(expression)
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    working = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculate", "content": result},
    ]
    messages = [
        {"role": "user", "content": question},
        *(working if uses_tool else []),
        {"role": "assistant", "content": f"The answer is {result}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(calculate)]}


def main() -> None:
    drawn = iter(problems(sum(SIZES.values()), random.Random(0)))
    folder = Path("calculator")
    folder.mkdir(exist_ok=True)
    for name, size in SIZES.items():
        # One demonstration in four does the sum in its head. The model copies the habit, but not the skill.
        rows = [
            demonstration(*next(drawn), index % 4 > 0) if name == "demonstrations" else prompt(*next(drawn))
            for index in range(size)
        ]
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"{name}.jsonl").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
