"""Bytes to lines: compression, encodings and line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import chardet

from kleash.data.first_rules import first_rules_apply
from kleash.data.limits import MAX_ROW_CHARACTERS
from kleash.errors import InputError, brief
from kleash.terminal import printable

_CHUNK_BYTES = 1 << 16
_START_BYTES = 1024
_EVIDENCE_BYTES = 1 << 18
_LONG_ASCII_RUN = re.compile(rb"([\0-\x7f]{24})[\0-\x7f]+([\0-\x7f]{24})")
# A few accents fit many code pages, and to chardet the Italian "è" is the commonest word of Russian. So the
# common Latin code pages get more weight. Text in another script outscores them many times over.
_PRIORS = {"cp1252": 6, "cp1250": 4, "cp1254": 4}
# Below this, as for one word or a few symbols, no language fits, and the commonest code page is taken.
_LEAST_SCORE = 0.05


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
    start, evidence = _evidence(path)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or start.count(0) > len(start) / 16:
        name = _detect(start)
        if name.startswith(("utf-16", "utf-32")):
            return TextFile(path, name, (f"read as {name}",))
        if encoding is None:
            raise InputError(f"{path} is not text. Give JSONL, JSON, CSV, TSV, txt, xlsx or Parquet.")
        return TextFile(path, encoding)
    # Damaged UTF-8 would pass for a legacy encoding. Read as UTF-8, it stops at the damaged line.
    valid, invalid = _count_utf8(evidence)
    if not invalid or (valid >= invalid and encoding is None):
        return TextFile(path, "utf-8")
    if encoding is not None:
        return TextFile(path, encoding)
    name = "cp1252" if first_rules_apply() else _detect(evidence)
    example = re.search(r"\w{0,12}[^\x00-\x7f]\w{0,12}", evidence.decode(name, "replace"))
    shown = f', as in "{printable(example[0])}"' if example else ""
    return TextFile(path, name, (f"not UTF-8, so read as {name}{shown} (--encoding names another)",))


def _detect(evidence: bytes) -> str:
    ranked = chardet.detect_all(
        evidence,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=_EVIDENCE_BYTES,
        prefer_superset=True,
    )
    scores = [(codecs.lookup(one["encoding"] or "cp1252").name, one["confidence"]) for one in ranked]
    best, name = max((confidence * _PRIORS.get(name, 1), name) for name, confidence in scores)
    return "cp1252" if best < _LEAST_SCORE and "cp1252" in dict(scores) else name


def _evidence(path: Path) -> tuple[bytes, bytes]:
    """The start of the file, and the words around its bytes that are not ASCII, wherever they are.

    chardet scores only the start of what it is given, and a large file should not be held in memory.
    """
    start, evidence, line_length = b"", b"", 0
    with open_bytes(path) as file:
        # A file with no line ends may be endless. Whoever reads it meets the limit on a row.
        while len(evidence) <= _EVIDENCE_BYTES and line_length <= MAX_ROW_CHARACTERS:
            if not (chunk := file.read(_CHUNK_BYTES)):
                break
            start = start or chunk[:_START_BYTES]
            line_length = 0 if b"\n" in chunk else line_length + len(chunk)
            if not chunk.isascii():
                # Quotes part the cells of a line, whose neighbours may be in another language.
                cells = chunk.replace(b'"', b"\n").splitlines(keepends=True)
                accented = b"".join(cell for cell in cells if not cell.isascii())
                evidence += _LONG_ASCII_RUN.sub(rb"\1 \2", accented)
    return start, evidence


def _count_utf8(evidence: bytes) -> tuple[int, int]:
    """How many characters beyond ASCII are valid UTF-8, and how many sequences of bytes are not."""
    is_whole = len(evidence) <= _EVIDENCE_BYTES
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(evidence, final=is_whole)
    invalid = text.count("\ufffd") - evidence.count("\ufffd".encode())
    return len(text) - len(text.encode("ascii", "ignore")) - invalid, invalid
