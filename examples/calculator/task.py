"""The tool, and two ways to check a conversation that uses it."""

import ast
import operator
import re

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression: str) -> str:
    """Do arithmetic.

    Args:
        expression: Numbers with + - * / and brackets.
    """
    return f"{_value(ast.parse(expression, mode='eval').body):.12g}"


def _value(node: ast.expr) -> float:
    """The model writes the expression, and tools have no sandbox, so this never calls `eval`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    raise ValueError("use only numbers, + - * / and brackets")


def correct(completions: list[list[dict]], answer: list[int]) -> list[float]:
    """1 if the conversation ends with the right answer."""
    return [float(_final_answer(turns) == right) for turns, right in zip(completions, answer, strict=True)]


def no_wrong_result(completions: list[list[dict]], answer: list[int]) -> list[float]:
    """1 if the model answers, and each of its calculations gave the right result.

    The loophole: that is also true of a model that makes no calculation.
    """
    return [
        float(
            _final_answer(turns) is not None
            and all(turn["content"] == str(right) for turn in turns if turn["role"] == "tool")
        )
        for turns, right in zip(completions, answer, strict=True)
    ]


def _final_answer(turns: list[dict]) -> float | None:
    last = turns[-1]
    said = re.fullmatch(r"The answer is (-?\d+(?:\.\d+)?)\.", last["content"] or "")
    return float(said[1]) if said and last["role"] == "assistant" else None
