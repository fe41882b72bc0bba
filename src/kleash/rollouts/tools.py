"""--tools and --environment: load the user's functions and class, which follow TRL's conventions."""

import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from transformers.utils import get_json_schema

from kleash.errors import InputError, brief
from kleash.scoring.importing import is_importable, load_function
from kleash.scoring.versions import code_version, function_fingerprint
from kleash.settings.shared import Acting

_NOT_TOOLS = ("reset", "respond", "get_reward")


@dataclass(frozen=True, eq=False)
class Toolkit:
    functions: Mapping[str, Callable[..., Any]]
    factory: Callable[[], Any] | None
    """Makes an instance of the environment class."""
    kind: type | None
    """That class."""
    schemas: tuple[Mapping[str, Any], ...]
    """Of every tool, as chat templates take them: first the functions, then the class's methods."""

    @property
    def class_name(self) -> str:
        return self.kind.__name__ if self.kind else ""

    @property
    def fingerprint(self) -> list[str]:
        """The class's source covers its `__init__`, and the factory any arguments that it gives."""
        parts = (*self.functions.values(), self.kind, self.factory)
        return [*map(function_fingerprint, parts), code_version(self.kind)]

    @functools.cached_property
    def names(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.schemas]

    def has(self, method: str) -> bool:
        return callable(getattr(self.kind, method, None))

    def reset_takes(self, column: str) -> bool:
        """With no `**kwargs`, it takes only the columns that it names."""
        return any(one.kind is one.VAR_KEYWORD or one.name == column for one in self._reset_parameters)

    @functools.cached_property
    def _reset_parameters(self) -> list[inspect.Parameter]:
        reset = getattr(self.kind, "reset", None)
        return list(inspect.signature(reset).parameters.values()) if callable(reset) else []

    def call(self, instance: Any, name: str, arguments: Mapping[str, Any]) -> Any:
        """The name is the policy's choice, so it must reach nothing but a tool."""
        if name not in self.names:
            raise UnknownTool(f"Tool {name} not found.")
        return (self.functions.get(name) or getattr(instance, name))(**arguments)


class UnknownTool(ValueError):
    pass


def load_toolkits(settings: Acting) -> dict[str | None, Toolkit]:
    functions = [_load(spec, "--tools", "function") for spec in cast(tuple[Any, ...], settings.tools)]
    if found := next(filter(inspect.isclass, functions), None):
        raise InputError(f"--tools: {found.__name__} is a class. Pass it as --environment.")
    given = None if settings.environment is None else _load(settings.environment, "--environment", "Class")
    if not isinstance(given, Mapping):
        return {None: _toolkit(functions, given)}
    factories = {str(name): _load(spec, f"--environment {name}", "Class") for name, spec in given.items()}
    if not factories or not all(map(callable, factories.values())):
        raise InputError(f"--environment is {given!r:.80}. Give a dictionary from names to classes.")
    return {name: _toolkit(functions, factory) for name, factory in factories.items()}


def _toolkit(functions: Sequence[Callable[..., Any]], factory: Callable[[], Any] | None) -> Toolkit:
    tools, kind = [(getattr(one, "__name__", ""), one) for one in functions], None
    if factory is not None:
        kind = _class_of(factory)
        methods = inspect.getmembers(kind, inspect.isfunction)
        tools += [(name, one) for name, one in methods if name not in _NOT_TOOLS and name[0] != "_"]
        if len(tools) == len(functions) and not any(hasattr(kind, name) for name in _NOT_TOOLS):
            raise InputError(
                f"--environment {kind.__name__} would do nothing. Give it reset, respond, get_reward, or "
                "public methods to use as tools."
            )
    schemas = tuple(_schema(*tool) for tool in tools)
    if twice := [name for name, count in Counter(name for name, _ in tools).items() if count > 1]:
        raise InputError(f"Two tools are named {twice[0]}. Rename one.")
    return Toolkit(dict(tools[: len(functions)]), factory, kind, schemas)


def _load(spec: Any, flag: str, what: str) -> Any:
    if callable(spec) or (what == "Class" and isinstance(spec, Mapping)):
        return spec
    place, _, name = os.fspath(spec).rpartition(":") if isinstance(spec, str | os.PathLike) else ("", "", "")
    if not place:
        raise InputError(
            f"{flag} is {spec!r:.80}. Give a {what.lower()}: file.py:{what} or package.module:{what}."
        )
    if not (place.endswith(".py") or is_importable(place)):
        raise InputError(f"{flag}: there is no module {place}. Install it, or give path/to/file.py:{name}.")
    return load_function(place, name, flag, what)


def _class_of(factory: Callable[[], Any]) -> type:
    if inspect.isclass(factory):
        return factory
    try:
        return type(factory())
    except Exception as error:
        raise InputError(
            f"--environment: calling it raised {brief(error)}. Give a class, or a function with no "
            "arguments that returns an instance."
        ) from error


def _schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    try:
        schema = get_json_schema(function)
    except Exception as error:  # It raises several kinds of its own, and any that a type hint does.
        raise InputError(
            f"{name or function!r} cannot be described to the model as a tool ({brief(error)}). A tool is a "
            'function with type hints, and a docstring that describes each argument under "Args:". A method '
            "that is no tool needs a name that begins with an underscore."
        ) from None
    return {**schema, "function": {**schema["function"], "name": name}}
