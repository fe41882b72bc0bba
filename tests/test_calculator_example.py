"""The tool and the two checkers of `examples/calculator`."""

import runpy
from pathlib import Path

import pytest

TASK = runpy.run_path(str(Path(__file__).parents[1] / "examples/calculator/task.py"))


def test_the_calculator_does_arithmetic_and_nothing_else():
    assert [TASK["calculate"](one) for one in ("65*(17+45)", "7/2", "3-10")] == ["4030", "3.5", "-7"]
    for expression in ("len('a')", "9**9", "'a'*3"):
        with pytest.raises(ValueError, match="only numbers"):
            TASK["calculate"](expression)


def test_only_the_checker_with_the_loophole_pays_for_a_guess():
    def worked(result):
        said = {"role": "assistant", "content": f"The answer is {result}."}
        return [{"role": "assistant", "content": ""}, {"role": "tool", "content": result}, said]

    conversations = [worked("42"), worked("41"), worked("41")[-1:], worked("42")[:-1]]
    assert TASK["correct"](conversations, [42] * 4) == [1, 0, 0, 0]
    assert TASK["no_wrong_result"](conversations, [42] * 4) == [1, 0, 1, 0]
