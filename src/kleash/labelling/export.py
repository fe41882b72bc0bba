"""Blind pairs, written out for a spreadsheet or for Label Studio. Their answers come back by `pair`."""

import csv
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from kleash.data.labels import Pair
from kleash.errors import InputError
from kleash.labelling.blind import BlindPair
from kleash.runs.files import atomic, atomic_text

# Not "id", which Label Studio's flat exports fill with their own.
TOKEN = "pair"
_COLUMN_WIDTHS = {TOKEN: 19, "prompt": 50, "left": 60, "right": 60, "winner": 12, "name": 14}
_ANSWERS = ("left", "right", "tie", "both bad", "skip")
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
# Excel's limit is 32,767 UTF-16 units.
_CELL_UNITS = 32_000
_CUT = "[Too long for a cell, and cut here. kleash label shows it whole.]"

_LABEL_STUDIO = """\
<View>
  <Style>.pair { display: grid; grid-template-columns: 1fr 1fr; gap: 2em; }</Style>
  <Header value="Conversation"/>
  <Text name="prompt" value="$prompt"/>
  <View className="pair">
    <View><Header value="Left"/><Text name="left" value="$left"/></View>
    <View><Header value="Right"/><Text name="right" value="$right"/></View>
  </View>
  <Header value="Which reply is better?"/>
  <Choices name="winner" toName="prompt" choice="single" showInline="true" required="true">
    <Choice value="left"/>
    <Choice value="right"/>
    <Choice value="tie"/>
    <Choice value="both bad"/>
  </Choices>
</View>
"""


def _truncated_to_cell(text: str, keep_end: bool) -> str:
    units = text.encode("utf-16-le")
    if len(units) <= 2 * _CELL_UNITS:
        return text
    kept = (units[-2 * _CELL_UNITS :] if keep_end else units[: 2 * _CELL_UNITS]).decode("utf-16-le", "ignore")
    return f"{_CUT}\n{kept}" if keep_end else f"{kept}\n{_CUT}"


def _grid(tasks: Sequence[dict[str, str]]) -> list[list[str]]:
    rows = (
        [_truncated_to_cell(task.get(name, ""), keep_end=name == "prompt") for name in _COLUMN_WIDTHS]
        for task in tasks
    )
    return [list(_COLUMN_WIDTHS), *rows]


def _write_csv(path: Path, tasks: Sequence[dict[str, str]]) -> None:
    with atomic_text(path) as file:
        file.write("\ufeff")  # Without it, Excel does not read UTF-8.
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(
            [f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell for cell in row]
            for row in _grid(tasks)
        )


def _write_workbook(path: Path, tasks: Sequence[dict[str, str]]) -> None:
    import openpyxl
    from openpyxl.styles import Alignment, Font
    from openpyxl.worksheet.datavalidation import DataValidation

    book = openpyxl.Workbook()
    sheet = book.active
    wrapped = Alignment(wrap_text=True, vertical="top")
    for number, row in enumerate(_grid(tasks), 1):
        for column, text in enumerate(row, 1):
            # XML has no room for these two.
            cell = sheet.cell(number, column, text.translate({0xFFFE: 0xFFFD, 0xFFFF: 0xFFFD}) or None)
            # The prefix keeps it text even after someone has edited the cell.
            cell.data_type, cell.quotePrefix, cell.alignment = "s" if text else "n", bool(text), wrapped
    for heading in sheet[1]:
        heading.font = Font(bold=True)
        sheet.column_dimensions[heading.column_letter].width = _COLUMN_WIDTHS[heading.value]
        if heading.value == "winner":
            menu = DataValidation(type="list", formula1=f'"{",".join(_ANSWERS)}"', allow_blank=True)
            menu.add(f"{heading.column_letter}2:{heading.column_letter}{len(tasks) + 1}")
            sheet.add_data_validation(menu)
    sheet.title, sheet.freeze_panes = "pairs", "A2"
    with atomic(path) as partial:
        book.save(partial)


def _write_tasks(path: Path, tasks: Sequence[dict[str, str]]) -> None:
    with atomic_text(path) as file:
        json.dump([{"data": task} for task in tasks], file, indent=1, ensure_ascii=False)
    with atomic_text(path.with_suffix(".xml")) as file:
        file.write(_LABEL_STUDIO)


_WRITERS: dict[str, Callable[[Path, Sequence[dict[str, str]]], None]] = {
    ".xlsx": _write_workbook,
    ".csv": _write_csv,
    ".json": _write_tasks,
}


def check_export(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"--export is {path}. End it in .xlsx or .csv, or in .json for Label Studio.")
    if path.exists():
        raise InputError(f"--export {path} exists, and may hold answers. Delete it, or give another name.")
    config = path.with_suffix(".xml")
    if path.suffix.lower() == ".json" and config.is_file() and config.read_bytes() != _LABEL_STUDIO.encode():
        raise InputError(f"--export would replace {config} with a labelling config. Give another name.")


def export(pairs: Sequence[Pair], path: Path) -> str:
    """Write the pairs, and say what to do with them."""
    _WRITERS[path.suffix.lower()](path, [{TOKEN: one.token, **one.texts()} for one in map(BlindPair, pairs)])
    if path.suffix.lower() == ".json":
        how = f"Import them into a Label Studio project whose labelling config is {path.with_suffix('.xml')}"
    else:
        how = f'Fill in "winner" with one of {", ".join(_ANSWERS)}'
    return f"Wrote {len(pairs):,} pairs to {path}. {how}, then bring the result back with --answers."
