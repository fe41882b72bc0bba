"""Import a reward function from a file or a module."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from kleash.errors import InputError, brief, suggest


def is_importable(module: str) -> bool:
    # An installed command, unlike `python -m`, does not look in the working folder.
    _add_to_path(Path.cwd())
    top = module.partition(".")[0]
    return top.isidentifier() and importlib.util.find_spec(top) is not None


def load_function(place: str, name: str, flag: str, what: str = "function") -> Any:
    """`name` from a .py file or a module. `what` is "function", or "Class" for a class or a dictionary."""
    path = Path(place).expanduser()
    if place.endswith(".py") and not path.is_file():
        raise InputError(f"{flag}: there is no file {place}. Give it as path/to/file.py:{what}.")
    try:
        module = _import_file(path.resolve()) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"{flag}: importing {place} failed with {brief(error)}. Fix that first.") from error
    function = getattr(module, name, None)
    if not (callable(function) or (what == "Class" and isinstance(function, Mapping))):
        is_wanted = inspect.isfunction if what == "function" else inspect.isclass
        known = [key for key, value in vars(module).items() if is_wanted(value)]
        raise InputError(f'{flag}: {place} has no {what.lower()} "{name}".{suggest(name, known)}')
    return function


def _import_file(path: Path) -> ModuleType:
    """Run a file once for each version of it, so that its functions share whatever it loads.

    It is imported through a stub on `sys.path`, where a spawned process that unpickles one of its functions
    finds it too. Its own name would not do, since another module may have that name.
    """
    name = f"_kleash_reward_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]}"
    stubs = Path(_stub_folder().name)
    (stubs / f"{name}.py").write_text(
        f"__file__ = {str(path)!a}\n"
        "exec(compile(__import__('pathlib').Path(__file__).read_bytes(), __file__, 'exec'))\n",
        encoding="ascii",
    )
    _add_to_path(stubs)
    _add_to_path(path.parent)
    importlib.invalidate_caches()
    return importlib.import_module(name)


@cache
def _stub_folder() -> TemporaryDirectory[str]:
    """Removed when the process exits."""
    return TemporaryDirectory(prefix="kleash-")


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
