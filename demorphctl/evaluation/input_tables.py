"""Parsing of the tables and scores that an evaluation takes as input."""

import math
from collections.abc import Sequence
from pathlib import Path

from demorphctl.errors import InputError
from demorphctl.inputs.tabular.table_io import TableRow, read_table


def parse_score(text: str, location: str) -> float:
    """Parse `text` as a finite number. An empty cell or `nan` is a failed attempt, and gives NaN.

    `location` names the file and the line in the error message.
    """
    message = f"{location}: {text[:40]!r} is not a score; write a number with a decimal point, such as 0.42."
    if "_" in text:  # float() would parse 1_000 as 1000.
        raise InputError(message)
    try:
        score = float(text or "nan")
    except ValueError:
        raise InputError(message) from None
    if math.isinf(score):
        raise InputError(message)
    return score


def read_rows(
    path: Path, required_columns: Sequence[str], nullable_columns: Sequence[str], optional_columns: Sequence[str] = ()
) -> list[TableRow]:
    """Read a table that has at least one row.

    `required_columns` need a value in every row. `nullable_columns` may have empty cells but must exist, because
    without them every rate would be zero and no error would show it. `optional_columns` may be absent.
    """
    rows = read_table(path, required_columns, [*nullable_columns, *optional_columns])
    if not rows:
        raise InputError(f"{path} has no rows.")
    for column in nullable_columns:
        if not any(column in row.cells for row in rows):
            expected_columns = ", ".join([*required_columns, *nullable_columns])
            raise InputError(f"{path} has no column {column!r}; it needs {expected_columns}.")
    return rows
