"""Tell one reward function from another: within a process, and between a run's start and its resume."""

import ast
import functools
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np

from kleash.runs.folder import digest

LAMBDA = "<lambda>"
UNKNOWN = "unknown"

_PLAIN = (str, bytes, int, float, type(None), range, Enum)
_MUTATORS = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "sort", "reverse"}
    | {"pop", "popleft", "popitem", "remove", "discard", "clear", "subtract", "move_to_end"}
)
_CONSTRUCTORS = ("__init__", "__post_init__")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MAX_DEPTH = 12
_MAX_ITEMS = 10_000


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
    source = _source(function)
    return UNKNOWN if source is None else digest([source])


def _source(function: Any) -> str | None:
    try:
        is_lambda = getattr(function, "__name__", "") == LAMBDA
        return _lambda_text(function) if is_lambda else inspect.getsource(function)
    except (OSError, TypeError, SyntaxError, ValueError):
        return None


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


def function_fingerprint(function: Any) -> str:
    """A digest of a callable's code, of the helpers that it calls, and of the values that they hold.

    Those are closures, defaults, globals, a partial's arguments and an object's attributes. Any that the code
    itself changes, such as a counter or a cache, is state and is left out. Libraries count only by name.
    """
    discovery = _Contents(set())
    discovery.describe(function)
    # A second pass, since one helper may read what a later one turns out to change.
    return digest([_Contents(discovery.state).describe(function)])


class _Contents:
    def __init__(self, state: set[str]) -> None:
        self.state = state
        """The names of the variables and attributes that the code changes."""
        self._seen: dict[int, Any] = {}

    def describe(self, value: Any, depth: int = 0) -> Any:
        """The value as JSON. Depth 0 is the reward itself, which is read even if it is installed."""
        if isinstance(value, _PLAIN):
            return hex(value) if type(value) is int else repr(value)  # repr refuses very long integers.
        if isinstance(value, PurePath):
            return value.name  # A project's folder may move.
        if isinstance(value, np.ndarray | np.generic):
            return value.shape, self.describe(value.ravel()[:_MAX_ITEMS].tolist(), depth + 1)
        if isinstance(value, re.Pattern):
            return repr(value.pattern), value.flags
        if depth > _MAX_DEPTH or id(value) in self._seen:
            return None
        if not isinstance(value, tuple | frozenset):  # Whether equal constants are one object is arbitrary.
            self._seen[id(value)] = value
        if isinstance(value, list | tuple):
            return len(value), [self.describe(item, depth + 1) for item in value[:_MAX_ITEMS]]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(item, depth + 1)) for item in list(value))
        if isinstance(value, dict):
            items = list(value.items()) if len(value) <= _MAX_ITEMS else []
            return len(value), sorted(repr(self.describe(item, depth + 1)) for item in items)
        if isinstance(value, functools.partial):
            held = {**_by_parameter(value), **value.keywords}
            return self.describe(value.func, depth), self._named(held, depth)
        if inspect.ismethod(value):
            return self.describe(value.__func__, depth), self.describe(value.__self__, depth + 1)
        if inspect.isfunction(value):
            return self._function(value, depth)
        return self._object(value, depth)

    def _named(self, values: Mapping[str, Any], depth: int) -> list[Any]:
        names = sorted(map(str, values))
        return [(n, self.describe(values.get(n), depth + 1)) for n in names if n not in self.state]

    def _function(self, function: Any, depth: int) -> Any:
        if (wrapped := getattr(function, "__wrapped__", None)) and _is_library(function):
            return self.describe(wrapped, depth)
        if depth and _is_library(function):
            return function.__qualname__
        code, source = function.__code__, _source(function.__code__ if wrapped else function)
        if source is None:  # Typed at a prompt. Without the source, its state cannot be told from the rest.
            constants = [one for part in _codes(code) for one in part.co_consts if isinstance(one, _PLAIN)]
            return [(part.co_code.hex(), part.co_names) for part in _codes(code)], repr(constants)
        if code.co_name not in _CONSTRUCTORS:
            self.state |= _changed_names(source)
        used = {name for part in _codes(code) for name in part.co_names} - {"__file__"}
        held = {name: function.__globals__[name] for name in used & function.__globals__.keys()}
        defaults = reversed(function.__defaults__ or ())
        held |= dict(zip(reversed(code.co_varnames[: code.co_argcount]), defaults, strict=False))
        held |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                held[name] = cell.cell_contents
        return source, self._named(held, depth)

    def _object(self, value: Any, depth: int) -> Any:
        if isinstance(value, SimpleNamespace):
            return self._named(vars(value), depth)
        if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return self.describe(getattr(value, "__wrapped__", wrapped), depth)
        kind = value if isinstance(value, type) else type(value)
        own = [base for base in kind.__mro__ if not _is_library(base) or (base is kind and not depth)]
        members = {name: member for base in reversed(own) for name, member in vars(base).items()}
        self.state |= {name for name, one in members.items() if isinstance(one, functools.cached_property)}
        if own and kind is not value:
            slots = [name for name, member in members.items() if inspect.ismemberdescriptor(member)]
            members |= {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
        shown = {
            name: one for name, one in members.items() if not name.startswith("__") or name == "__call__"
        }
        return kind.__name__, self._named(shown, depth)


def _is_library(definition: Any) -> bool:
    if inspect.isfunction(definition):
        return definition.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))
    module = str(definition.__module__)
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in sys.stdlib_module_names or file.startswith(_LIBRARIES)


def _codes(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the comprehensions and functions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _by_parameter(partial: functools.partial[Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(partial.func).bind_partial(*partial.args).arguments)
    except (TypeError, ValueError):
        return {"*": partial.args}


def _changed_names(source: str) -> set[str]:
    """The outer variables and the attributes that this code assigns to, or changes in place."""
    is_definition = source.lstrip().startswith(("def", "async", "@"))
    try:
        tree = ast.parse(
            (f"if 1:\n{source}" if source[0].isspace() else source) if is_definition else f"({source})"
        )
    except SyntaxError:
        return set()
    names: set[str] = set()
    for node in ast.walk(tree):
        target: ast.AST | None = None
        if isinstance(node, ast.Global | ast.Nonlocal):
            names.update(node.names)
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node
        elif isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
            target = node.value
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name | ast.Attribute):
            names.add(target.id if isinstance(target, ast.Name) else target.attr)
    return names
