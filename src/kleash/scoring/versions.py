"""Tell one reward function from another: within a process, and between a run's start and its resume."""

import ast
import functools
import inspect
from pathlib import Path
from typing import Any

from kleash.runs.folder import digest

LAMBDA = "<lambda>"


def function_identity(function: Any) -> Any:
    """Equal for one function, even when its file was imported twice or a method was bound twice."""
    if isinstance(function, functools.partial):
        return function_identity(function.func), function.args, function.keywords
    if (code := getattr(function, "__code__", None)) is None:
        return id(function)
    held = [getattr(function, "__self__", None), function.__defaults__, *(function.__closure__ or ())]
    place = Path(code.co_filename).resolve(), code.co_qualname, tuple(code.co_positions())
    return place, [id(value) for value in held]


def code_version(function: Any) -> str:
    """A digest of the function's own source. Runs and label files store it, so it must keep its value."""
    try:
        is_lambda = getattr(function, "__name__", "") == LAMBDA
        return digest([_lambda_text(function) if is_lambda else inspect.getsource(function)])
    except (OSError, TypeError, SyntaxError, ValueError):
        return "unknown"


def _lambda_text(function: Any) -> str:
    """The lambda's own source. `getsource` gives its whole line, such as the call that it is passed to."""
    code, source = function.__code__, "".join(inspect.findsource(function)[0])
    # The instructions that only enter and leave a function have no width.
    spans = [(line, start) for line, _, start, end in code.co_positions() if start or end]

    def holds_the_code(node: ast.Lambda) -> bool:
        first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        return node.lineno == code.co_firstlineno and all(first <= span <= last for span in spans)

    lambdas = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Lambda))
    innermost = max(filter(holds_the_code, lambdas), key=lambda node: node.col_offset)
    return ast.get_source_segment(source, innermost) or ""
