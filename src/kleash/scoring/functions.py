"""A Python function as a reward, called as TRL's GRPO trainer calls one."""

import asyncio
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from kleash.data.records import Reply
from kleash.errors import InputError, brief, suggest
from kleash.scoring.scorer import ScoringContext, ScoringError, describe_reply
from kleash.scoring.versions import code_version, function_identity


class FunctionScorer:
    may_change_on_resume = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        plain = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(plain, "__name__", type(plain).__name__)
        self.identity = f"function {function_identity(function)}"
        self.version = code_version(plain)
        self._signature = inspect.signature(getattr(function, "forward", function))
        # All calls share one event loop, since async clients bind to it. It has its own thread, since a
        # notebook already runs a loop.
        self._thread = ThreadPoolExecutor(1)
        self._runner = asyncio.Runner()

    def score(self, replies: Sequence[Reply], context: ScoringContext) -> Sequence[Any]:
        arguments = self._arguments(replies, context)
        try:
            return self._call(arguments)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise ScoringError(
                f"{self.name} raised {brief(error)} ({frame.filename}, line {frame.lineno}) "
                f"on {self._failing_reply(replies)}. Fix the function, and run the same command again."
            ) from error

    def _call(self, arguments: dict[str, Any]) -> Any:
        result = self._function(**arguments)
        return (
            self._thread.submit(self._runner.run, _awaited(result)).result()
            if inspect.isawaitable(result)
            else result
        )

    def _failing_reply(self, replies: Sequence[Reply]) -> str:
        """Name the reply that the function fails on, by bisecting the batch while the failure repeats."""
        while len(replies) > 1:
            for half in (replies[: len(replies) // 2], replies[len(replies) // 2 :]):
                try:
                    self._call(self._arguments(half, ScoringContext()))
                except Exception:
                    replies = half
                    break
            else:
                return f"a batch of {len(replies)} that begins with {describe_reply(replies[0])}"
        return describe_reply(replies[0])

    def _arguments(self, replies: Sequence[Reply], context: ScoringContext) -> dict[str, Any]:
        columns = dict.fromkeys(name for reply in replies for name in reply.prompt.columns)
        offered = {
            # Copies, so that a function which edits its arguments cannot change the data.
            **{
                str(name): [deepcopy(reply.prompt.columns.get(name)) for reply in replies] for name in columns
            },
            "prompts": [reply.prompt.plain for reply in replies],
            "completions": [
                reply.text if isinstance(reply.prompt.content, str) else deepcopy(list(reply.turns))
                for reply in replies
            ],
            "completion_ids": [
                None if reply.token_ids is None else list(reply.token_ids) for reply in replies
            ],
            "trainer_state": SimpleNamespace(global_step=context.steps_done, max_steps=context.steps),
            "log_metric": lambda name, value: context.metrics.setdefault(name, []).append(float(value)),
            "log_extra": lambda column, values: context.extras.__setitem__(column, list(values)),
        }
        parameters = self._signature.parameters
        for name, parameter in parameters.items():
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and name not in offered:
                raise InputError(
                    f'{self.name} takes "{name}", which is no column of the data.{suggest(name, offered)} '
                    f"It is called by keyword, and can take: {', '.join(offered)}."
                )
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: value for name, value in offered.items() if takes_any or name in parameters}


async def _awaited(result: Any) -> Any:
    return await result


def is_importable(module: str) -> bool:
    # An installed command, unlike `python -m`, does not look in the working folder.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    top = module.partition(".")[0]
    return top.isidentifier() and importlib.util.find_spec(top) is not None


def load_function(place: str, name: str, flag: str) -> Callable[..., Any]:
    """`name` from a .py file or a module."""
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise InputError(f"{flag}: there is no file {place}. Give it as path/to/file.py:function.")
    try:
        module = (
            _run_file(Path(place).expanduser().resolve())
            if place.endswith(".py")
            else importlib.import_module(place)
        )
    except Exception as error:
        raise InputError(f"{flag}: importing {place} failed with {brief(error)}. Fix that first.") from error
    function = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f'{flag}: {place} has no function "{name}".{suggest(name, functions)}')
    return function


def _run_file(path: Path) -> ModuleType:
    """Run a file once for each version of it, so that its functions share whatever it loads."""
    source = path.read_bytes()
    name = f"_kleash_reward_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
