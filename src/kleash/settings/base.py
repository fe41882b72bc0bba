"""How settings are declared, and how a declaration becomes a typed function.

A command's settings are one frozen pydantic dataclass. Its fields are the function's arguments and the
command's flags, and the string under each field is its help.
"""

import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeAlias, TypeVar, get_type_hints

from pydantic import BeforeValidator, ConfigDict, ValidationError

from kleash.errors import InputError
from kleash.settings.other_names import suggest_setting

CONFIG = ConfigDict(
    extra="forbid",
    allow_inf_nan=False,
    arbitrary_types_allowed=True,
    defer_build=True,
)


@dataclass(frozen=True)
class Flag:
    """How a field appears on the command line, where its type alone does not say."""

    metavar: str | None = None
    positional: bool = False
    python_only: bool = False


def _as_list(value: Any) -> Any:
    """One value where several are allowed. A (model, tokenizer) pair is one value, and None is none."""
    if value is None:
        return []
    is_loaded_model = isinstance(value, tuple) and len(value) == 2 and hasattr(value[0], "state_dict")
    return list(value) if isinstance(value, list | tuple) and not is_loaded_model else [value]


OneOrMore = BeforeValidator(_as_list)

RUBRIC = "FILE|COLUMN"
_RUBRIC_FILE = re.compile(r"\.(txt|md|jsonl?|[ct]sv|xlsx?|ya?ml|toml|parquet)$|^[.~]*/|\w/\w", re.IGNORECASE)

# Type checkers see what each input may be. At run time they are checked where they are opened, which
# keeps torch out of `--help` and leaves a user's objects uncopied.
if TYPE_CHECKING:
    from torch.nn import Module

    PathSource: TypeAlias = str | os.PathLike[str]
    ModelSource: TypeAlias = PathSource | Module | tuple[Module, Any]
    DataSource: TypeAlias = PathSource | Iterable[str | Mapping[str, Any] | Sequence[Mapping[str, Any]]]
    ScorerSource: TypeAlias = ModelSource | Callable[..., Any]
    ScorerSources: TypeAlias = ScorerSource | Sequence[ScorerSource]
    RubricSource: TypeAlias = PathSource | Sequence[str | Mapping[str, Any]]
    Texts: TypeAlias = str | Sequence[str]
    CodeSource: TypeAlias = PathSource | Callable[..., Any]
    CodeSources: TypeAlias = CodeSource | Sequence[CodeSource]
    EnvironmentSource: TypeAlias = CodeSource | Mapping[str, CodeSource]
else:
    PathSource = Path
    ModelSource = Annotated[Any, Flag("MODEL")]
    DataSource = Annotated[Any, Flag("FILE")]
    ScorerSource = Annotated[Any, Flag("SPEC")]
    ScorerSources = Annotated[tuple[Any, ...], OneOrMore, Flag("SPEC")]
    RubricSource = Annotated[Any, Flag(RUBRIC)]
    Texts = Annotated[tuple[str, ...], OneOrMore, Flag("TEXT")]
    EnvironmentSource, CodeSources = ScorerSource, ScorerSources

P = ParamSpec("P")
S = TypeVar("S")
R = TypeVar("R")


def rereadable(value: Any) -> Any:
    """A generator can be read only once, so it is made a list."""
    return list(value) if isinstance(value, Iterator) else value


def is_chat_model(spec: Any) -> bool:
    return isinstance(spec, str) and spec.startswith("llm:")


def is_rubric_file(name: str, folder: Path = Path()) -> bool:
    """Whether it names a file, or is spelled like one. If not, it names a column."""
    return os.path.isfile(folder / name) or ("\n" not in name and bool(_RUBRIC_FILE.search(name)))  # noqa: PTH113 (Path's raises on a long name.)


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def validated(declaration: Callable[..., S], *args: Any, **values: Any) -> S:
    """Build settings, turning every validation error into one `InputError` that names the flags."""
    names = [field.name for field in fields(declaration)]  # type: ignore[arg-type]
    for key in values:
        if key not in names:
            raise InputError(f'Unknown setting "{key}".{suggest_setting(key, names)}')
    positional = [field.name for field in fields(declaration) if not field.kw_only]  # type: ignore[arg-type]
    try:
        return declaration(*args, **values)
    except ValidationError as error:
        raise InputError("\n".join(_explain(problem, positional) for problem in error.errors())) from None


def _explain(problem: Mapping[str, Any], positional: list[str]) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    where = problem["loc"][0]
    if isinstance(where, int) and where >= len(positional):
        return f"Only {', '.join(positional)} can be given by position. Name the other settings."
    flag = flag_name(positional[where] if isinstance(where, int) else where)
    if problem["type"] == "missing":
        return f"{flag} is required."
    return f"{flag} is {problem['input']!r}; {message[0].lower()}{message[1:].rstrip('.')}."


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def changed_from_default(settings: Any) -> list[str]:
    """The names of the settings that are not at their default, or that have none."""

    def is_changed(field: Field[Any]) -> bool:
        value, default = getattr(settings, field.name), _default(field)
        # A user's table or array answers `!=` for each of its cells.
        return value is not default if default is None or default is MISSING else value != default

    return [field.name for field in fields(settings) if is_changed(field)]


def refuse_unused(settings: Any, names: Collection[str], reason: str) -> None:
    """Refuse any of these settings that is not at its default."""
    for name in changed_from_default(settings):
        if name in names:
            raise InputError(f"{flag_name(name)} would do nothing, since {reason}. Leave it out.")


def command(declaration: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Give a function of one settings object the signature of those settings."""

    def decorate(stage: Callable[[S], R]) -> Callable[P, R]:
        @functools.wraps(stage)
        def call(*args: P.args, **values: P.kwargs) -> R:
            return stage(validated(declaration, *args, **values))

        returns = signature(stage).return_annotation
        call.__signature__ = Signature(_parameters(declaration), return_annotation=returns)  # type: ignore[attr-defined]
        return call

    return decorate


def _parameters(declaration: Any) -> list[Parameter]:
    """From the fields, since pydantic gives the class its signature only once it has been used."""
    hints = get_type_hints(declaration)
    return [
        Parameter(
            field.name,
            Parameter.KEYWORD_ONLY if field.kw_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if _default(field) is MISSING else _default(field),
            annotation=hints[field.name],
        )
        for field in sorted(fields(declaration), key=lambda field: bool(field.kw_only))
    ]


def without_secrets(text: str) -> str:
    """Any URL in the text, less its password and query string."""
    return re.sub(r"(https?://)(?:[^/?\s]*@)?([^?\s]*)\S*", r"\1\2", text)


def recorded(settings: Any) -> dict[str, Any]:
    """Settings as they are kept in a run's folder. Objects are named, not stored."""
    return {field.name: _recordable(getattr(settings, field.name)) for field in fields(settings)}


def _recordable(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return without_secrets(os.fspath(value))
    if isinstance(value, tuple) and len(value) <= 64:
        return [_recordable(item) for item in value]
    if isinstance(value, dict):
        return {name: _recordable(item) if callable(item) else item for name, item in value.items()}
    if value is None or isinstance(value, int | float):
        return value
    if hasattr(value, "get_vocab"):
        return "<tokenizer>"  # transformers renames their classes.
    return f"<{getattr(value, '__qualname__', type(value).__name__)}>"
