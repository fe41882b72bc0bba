"""Telling what kind of source was given, by its content first and its name second."""

import difflib
import os
import re
from dataclasses import replace
from pathlib import Path

from kleash.data.columns import plain
from kleash.data.sources.binary import open_parquet, open_workbook, sheet_names
from kleash.data.sources.delimited import header_under, open_delimited
from kleash.data.sources.hugging_face import open_hub_dataset, open_saved_dataset
from kleash.data.sources.json_files import open_json
from kleash.data.sources.location import Location, parse_location
from kleash.data.sources.objects import open_object
from kleash.data.sources.row_source import NumberedRows, RowSource
from kleash.data.sources.selection import select_rows
from kleash.data.sources.text import TextFile, open_bytes, open_text
from kleash.errors import InputError, brief
from kleash.settings.base import DataSource
from kleash.settings.reading import Reading

DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx", ".xls", ".parquet", ".gz"}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CONFIGS = re.compile(r"---\n(?:(?!---\n).*\n)*?configs:")
_JSON_START = re.compile(r'\s*(?:(?://|```)[^\n]*\s*)*+(?:\{\s*"[^"\n]*"\s*:|\[\s*(?:\[\s*)?\{\s*")')
_OTHER_FILES = {
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel workbook. Save it as xlsx or CSV",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Fetch the data with git lfs pull",
    b"%PDF-": "is a PDF. Save its rows as CSV or JSONL",
    b"BZh91AY": "is packed with bzip2. Unpack it, or use gzip",
    b"\xfd7zXZ": "is packed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "is packed with zstd. Unpack it, or use gzip",
    b"\xff\xff\xff\xff": "is one Arrow file of a saved dataset. Give the folder that holds it",
    b"<!DOCTYPE html": "is a web page, not the data. Download the raw file",
}


def open_source(source: DataSource, reading: Reading, name: str) -> tuple[str, RowSource]:
    """The source, and what to call it."""
    if not isinstance(source, str | os.PathLike):
        return name, open_object(source, name, reading.columns)
    given = os.fspath(source)
    try:
        location = parse_location(source)
        name, opened, conditions = _open_location(location, reading, may_be_on_hub=isinstance(source, str))
    except (OSError, RuntimeError) as error:
        raise InputError(f"{given[:200]} could not be opened ({brief(error)}). Check the path.") from None
    return name, select_rows(opened, name.partition("#")[0], conditions)


def _open_location(
    location: Location, reading: Reading, may_be_on_hub: bool
) -> tuple[str, RowSource, list[str]]:
    """The name, the source, and the parts of the location that select rows."""
    path = location.path
    sheets = sheet_names(path) if location.parts and path.is_file() and _is_zip(path) else []
    conditions = [part for part in location.parts if "=" in part and part not in sheets]
    parts = [part for part in location.parts if part not in conditions]
    if path.is_dir():
        if not is_saved_dataset(path):
            raise InputError(f"{path} is a folder, and not a saved dataset. Name one file in it.")
        if not _is_from_save_to_disk(path):
            return path.resolve().name + location.suffix, open_hub_dataset(str(path), None, parts), conditions
        return path.resolve().name, open_saved_dataset(path, "#".join(parts) or None), conditions
    if path.is_file():
        opened = _open_file(path, "#".join(parts) or None, reading)
        return path.name + location.suffix, replace(opened, path=path), conditions
    if path.exists():
        raise InputError(f"{path} is not a regular file, and data is read more than once. Save it first.")
    name, _, revision = path.as_posix().partition("@")
    is_local = Path(name).suffix.lower() in DATA_SUFFIXES or Path(name).parent.exists()
    if may_be_on_hub and _HUB_NAME.fullmatch(name) and not is_local:
        if parts and not revision:  # It may also come last: owner/name#config@v2.
            parts[-1], _, revision = parts[-1].partition("@")
        return path.as_posix() + location.suffix, open_hub_dataset(name, revision or None, parts), conditions
    raise _missing(path)


def _is_zip(path: Path) -> bool:
    with open_bytes(path) as file:
        return file.read(4) == b"PK\x03\x04"


def is_saved_dataset(folder: Path) -> bool:
    return _is_from_save_to_disk(folder) or _has_dataset_card(folder)


def _is_from_save_to_disk(folder: Path) -> bool:
    """A checkpoint has a state.json too, beside its tensors or its shards."""
    is_one_split = (folder / "state.json").exists() and not any(folder.glob("*.safetensors"))
    return (is_one_split and not (folder / "shards").is_dir()) or (folder / "dataset_dict.json").exists()


def _has_dataset_card(folder: Path) -> bool:
    """A copy of a hub dataset lists its configurations at the top of its README."""
    card = folder / "README.md"
    return card.is_file() and bool(_CONFIGS.match(card.read_text(encoding="utf-8-sig", errors="replace")))


def _missing(path: Path) -> InputError:
    beside = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    near = difflib.get_close_matches(path.name, beside, n=1, cutoff=0.75)
    cure = f"Did you mean {path.with_name(near[0])}?" if near else "Check the path."
    return InputError(f"{path}: there is no such file. {cure}")


def _open_file(path: Path, part: str | None, reading: Reading) -> RowSource:
    with open_bytes(path) as file:
        start = file.read(64)
    for magic, problem in _OTHER_FILES.items():
        if start.startswith(magic):
            raise InputError(f"{path} {problem}.")
    if _is_zip(path):
        return open_workbook(path, part, reading.columns)
    if part is not None:
        raise InputError(
            f'{path} has no sheets or splits. Leave out "#{part}", or select rows with "#COLUMN=VALUE".'
        )
    if start.startswith(b"PAR1\x15"):
        return open_parquet(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        return open_parquet(path)
    text = open_text(path, reading.encoding)
    source = _open_text(text, suffix, reading)
    return replace(source, notes=text.notes + source.notes)


def _open_text(file: TextFile, suffix: str, reading: Reading) -> RowSource:
    with file.open() as text:
        start = text.read(4096)
    if suffix in (".jsonl", ".ndjson", ".json") or _JSON_START.match(start):
        return open_json(file, suffix != ".json", reading.columns)
    if suffix in (".txt", ".text"):
        header = header_under(file, "\t", reading.columns)
        # Excel saves a single column with no tab at all.
        is_one_column = header.index == 0 and list(map(plain, header.cells)) in (["prompt"], ["prompts"])
        if not is_one_column and not (header.known and len(header.cells) > 1):
            return RowSource("text, a row on each line", lambda: _lines(file))
    return open_delimited(file, reading.columns)


def _lines(file: TextFile) -> NumberedRows:
    # Space at the end of a line cannot be seen, and would change how a model continues the prompt.
    return ((number, line.rstrip()) for number, line in enumerate(file.lines(), 1) if line.strip())
