"""The answer files of MT-Bench, Arena-Hard and Vicuna, which leave each question's text to another file."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kleash.data.columns import ROLES, plain
from kleash.data.layouts.cells import shown
from kleash.data.limits import BadRow
from kleash.data.paths import value_at
from kleash.data.sources.opening import open_source
from kleash.data.sources.row_source import NumberedRows, RowSource
from kleash.errors import InputError
from kleash.settings.reading import Reading

_ID = "question_id"
_FILE = "question.jsonl"


def with_questions(source: RowSource, name: str, reading: Reading) -> RowSource:
    """Join each answer with its question, from the folder where the benchmarks keep them."""
    folders = source.path.absolute().parents[:2] if source.path else ()
    if (path := next((one / _FILE for one in folders if (one / _FILE).is_file()), None)) is None:
        raise InputError(
            f"{name} holds answers without their questions. Put the benchmark's {_FILE} beside it or in the "
            f'folder above, or add a "prompt" column. To use the ids as prompts, pass --columns prompt={_ID}.'
        )
    rows_of_questions = open_source(path, reading, _FILE)[1].rows()
    questions = {str(row.get(_ID)): row for _, row in rows_of_questions if isinstance(row, Mapping)}

    def rows() -> NumberedRows:
        for number, row in source.rows():
            if not isinstance(row, Mapping):
                yield number, row
            elif (question := questions.get(str(row.get(_ID)))) is None:
                yield number, BadRow("unknown question", f"{path} has no question {shown(row.get(_ID))}")
            elif "text" in row and "text" in question:  # Vicuna's files call both "text".
                rest = {key: value for key, value in {**question, **row}.items() if key != "text"}
                yield number, {"prompt": question["text"], "completion": row["text"], **rest}
            else:
                yield number, {**question, **row}

    return replace(source, rows=rows, notes=(*source.notes, f"the questions are from {path}"))


def lacks_question(row: Any) -> bool:
    if not isinstance(row, Mapping) or _ID not in row:
        return False
    is_answer = (
        value_at(row, "choices.0.turns") is not None or {"answer_id", "model_id", "text"} <= row.keys()
    )
    return is_answer and not any(plain(name) in ROLES["prompt"] for name in row if name != "text")
