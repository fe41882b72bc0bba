"""Bytes to lines: compression, encodings and line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import chardet

from kleash.data.limits import MAX_ROW_CHARACTERS
from kleash.errors import InputError, brief

_CHUNK_BYTES = 1 << 16
_PIECE_BYTES = 1024
_EVIDENCE_BYTES = 1 << 18


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's bytes, unpacked if they are gzip, whatever its name."""
    try:
        with path.open("rb") as file:
            packed = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if packed else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(
            f"{path} is a damaged or unfinished gzip file ({brief(error)}). Copy it again."
        ) from None
    except OSError as error:
        raise InputError(f"{path} could not be read ({brief(error)}). Check its permissions.") from None


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    notes: tuple[str, ...] = ()

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """The text without its byte-order mark, with every kind of line end as \\n."""
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with open_bytes(self.path) as file, io.TextIOWrapper(file, encoding=encoding) as text:
            try:
                yield text
            except UnicodeError:
                raise InputError(
                    f"{self._undecodable_place()}: a byte is not {self.encoding}. The file is cut short, "
                    "mixes encodings or has another one. Retype that line, save the file as UTF-8, or name "
                    "its encoding with --encoding."
                ) from None

    def _undecodable_place(self) -> str:
        with open_bytes(self.path) as file, suppress(UnicodeError):
            text, line = io.TextIOWrapper(file, self.encoding, errors="surrogateescape"), 1
            while chunk := text.read(_CHUNK_BYTES):
                if escaped := re.search("[\udc80-\udcff]", chunk):
                    line += chunk.count("\n", 0, escaped.start())
                    return f"{self.path}, line {line}"
                line += chunk.count("\n")
        return str(self.path)

    def lines(self) -> Iterator[str]:
        with self.open() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise too_long(self.path, number)
                # Files that were joined end to end have marks in the middle.
                yield line.removeprefix("\ufeff")


def too_long(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: one row may hold at most {MAX_ROW_CHARACTERS:,} characters. "
        "Save the data as JSONL, with one row on each line."
    )


def open_text(path: Path, encoding: str | None) -> TextFile:
    """Detect the encoding. `encoding` applies only to files that are not Unicode."""
    evidence = _evidence(path)
    era = chardet.EncodingEra.MODERN_WEB
    detected = chardet.detect(evidence, encoding_era=era, max_bytes=_EVIDENCE_BYTES)["encoding"]
    if detected is None and encoding is None and b"\0" in evidence:
        raise InputError(f"{path} is not text. Give JSONL, JSON, CSV, TSV, txt, xlsx or Parquet.")
    name = codecs.lookup(detected or encoding or "utf-8").name
    if name in ("ascii", "utf-8", "utf-8-sig"):
        return TextFile(path, "utf-8")
    if name.startswith("utf"):
        return TextFile(path, name, (f"read as {name}",))
    if encoding is not None:
        return TextFile(path, encoding)
    if _is_damaged_utf8(evidence):
        return TextFile(path, "utf-8")  # Reading it stops at the damaged line, and names it.
    example = re.search(r"\w{0,12}[^\x00-\x7f]\w{0,12}", evidence.decode(name, "replace"))
    shown = f', as in "{example[0]}"' if example else ""
    return TextFile(path, name, (f"not UTF-8, so read as {name}{shown} (--encoding names another)",))


def _evidence(path: Path) -> bytes:
    """The start of the file, and its later lines that are not plain ASCII, wherever they are.

    chardet scores only the start of what it is given, and a large file should not be held in memory.
    """
    with open_bytes(path) as file:
        evidence, line_length = file.read(_PIECE_BYTES), 0
        # A file with no line ends may be endless. Whoever reads it meets the limit on a row.
        while len(evidence) <= _EVIDENCE_BYTES and line_length <= MAX_ROW_CHARACTERS:
            if not (chunk := file.read(_CHUNK_BYTES)):
                break
            line_length = 0 if b"\n" in chunk else line_length + len(chunk)
            if not chunk.isascii():
                pieces = iter(partial(io.BytesIO(chunk).readline, _PIECE_BYTES), b"")
                evidence += b"".join(piece for piece in pieces if not piece.isascii() or b"\0" in piece)
    return evidence


def _is_damaged_utf8(evidence: bytes) -> bool:
    """Most non-ASCII characters are valid UTF-8, and any other encoding would garble them all."""
    text = evidence.decode("utf-8", "replace")
    return 0 < 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))
