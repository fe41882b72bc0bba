"""Notice that a stored file has been truncated, zeroed or deleted since it was written."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from kleash.errors import InputError
from kleash.runs.files import file_digest

# People edit an exported model's configs and template on purpose, and `kleash report` rewrites a report.
_EDITABLE_IN_A_MODEL = (".json", ".jinja", ".md", ".txt")


def checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """For those of these files that exist, and all files in these folders, by their path within `folder`."""
    paths = (path for name in names for path in (folder / name, *sorted((folder / name).rglob("*"))))
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in paths if path.is_file()}


def find_damage(folder: Path, stored: Mapping[str, str]) -> str | None:
    """Say which file is not as its checksum says, if any."""
    for name, checksum in stored.items():
        if not (path := folder / name).is_file():
            return f"{name} is missing"
        try:
            if file_digest(path) != checksum and not _is_edited(path, name):
                return f"{name} does not match its checksum"
        except InputError:
            return f"{name} cannot be read"
    return None


def _is_edited(path: Path, name: str) -> bool:
    """Whether a changed file is one that may be changed, and is still well formed."""
    if path.suffix != ".html" and not ("/" in name and path.suffix in _EDITABLE_IN_A_MODEL):
        return False
    content = path.read_bytes().strip()
    if path.suffix == ".json":
        try:
            return isinstance(json.loads(content), dict)
        except ValueError:
            return False
    return bool(content) and b"\0" not in content and (path.suffix != ".html" or content.endswith(b"</html>"))
