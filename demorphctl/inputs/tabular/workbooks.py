"""Reading of Excel and OpenDocument workbooks as text cells."""

import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, time
from pathlib import Path
from typing import Any

from demorphctl.errors import InputError
from demorphctl.inputs.file_listing import escape_filename
from demorphctl.inputs.isolation import run_isolated, set_memory_limit
from demorphctl.inputs.limits import MAX_TABLE_BYTES, MIB
from demorphctl.inputs.tabular.sheet_markup import SheetMarkup, read_sheet_markup

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # ZIP, and OLE2 for .xls and encrypted workbooks.
_MEMORY_PER_XML_BYTE = 3
_SIGNIFICANT_DIGITS = 15  # The precision of a spreadsheet's numbers.


@dataclass(frozen=True)
class Sheet:
    """The non-empty `rows` of a sheet by row number, and the `problem` of its `SheetMarkup`."""

    rows: dict[int, list[str]]
    problem: str | None = None


def is_workbook(data: bytes) -> bool:
    """Return whether the table file `data` is a workbook and not delimited text."""
    return data.startswith(_WORKBOOK_SIGNATURES)


def read_sheets(path: Path, data: bytes) -> list[Sheet]:
    """Return the visible sheets of the workbook `data`. `path` is used in error messages."""
    name = escape_filename(path)
    # calamine allocates the whole rectangle between the first and the last cell of a sheet.
    limit_error = InputError(
        f"{name} is over the memory or time limit for a workbook; delete any stray cells far from the table "
        "(Ctrl+End selects the last), or save it as CSV UTF-8."
    )
    return run_isolated(_iter_sheets, name, data, limit_error=limit_error) or [Sheet({})]


def _iter_sheets(name: str, data: bytes) -> Iterator[Sheet]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        uncompressed_bytes = sum(member.file_size for member in archive.infolist())
        if uncompressed_bytes > MAX_TABLE_BYTES:
            raise InputError(
                f"{name} has {uncompressed_bytes:,} bytes uncompressed, which is over the limit of "
                f"{MAX_TABLE_BYTES // MIB} MiB; save it as CSV UTF-8."
            )
        set_memory_limit(_MEMORY_PER_XML_BYTE * uncompressed_bytes)
        markups = read_sheet_markup(archive)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = [
            _build_sheet(workbook.get_sheet_by_name(metadata.name, load_merged_cells=False), markups[metadata.name])
            for metadata in workbook.sheets_metadata
            if metadata.visible == SheetVisibleEnum.Visible
        ]
    except InputError, MemoryError:
        raise
    except BaseException as error:  # A Rust panic in calamine does not derive from Exception.
        raise InputError(
            f"{name} is an old, damaged or protected workbook; save it as .xlsx, .ods or CSV UTF-8."
        ) from error
    yield from sheets


def _build_sheet(values: Any, markup: SheetMarkup) -> Sheet:
    """Combine the calamine sheet `values` with its `markup`. A merged cell's value is repeated in each of its rows."""
    if values.start is None:
        return Sheet({}, markup.problem)
    # `iter_rows` starts at the first row, but at the first used column.
    empty_cells = [""] * values.start[1]
    rows = {
        row_number: empty_cells + [_format_cell(cell) for cell in cells]
        for row_number, cells in enumerate(values.iter_rows(), 1)
        if cells.count("") < len(cells)
    }
    for (row_number, column_index), text in markup.displayed_ids.items():
        rows[row_number][column_index] = text
    last_row_number = max(rows, default=0)
    for (first_row_number, column_index), row_count in markup.merged_row_counts.items():
        merged_cell = rows.get(first_row_number, [])[column_index : column_index + 1]
        for row_number in range(first_row_number + 1, min(first_row_number + row_count, last_row_number + 1)):
            if merged_cell and row_number in rows:
                rows[row_number][column_index] = merged_cell[0]
    return Sheet(rows, markup.problem)


def _format_cell(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float | int) and abs(cell) >= 10**_SIGNIFICANT_DIGITS:
        return f"{cell:.5E}"  # As in a CSV export, so that id validation rejects the rounded number.
    if isinstance(cell, float):
        return f"{cell:.{_SIGNIFICANT_DIGITS}g}"
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    return str(cell)
