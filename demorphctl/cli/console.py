"""Terminal output. Data goes to stdout; messages and progress bars go to stderr."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice

from demorphctl.progress import Progress, ignore_progress

_WIDTH_SAMPLE_ROWS = 1000
"""Column widths are computed from this many rows, so that a table of any length can be streamed."""


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters in `text`, so that a file name cannot control the terminal or forge a line."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def print_message(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def format_nonzero_counts(counts: Mapping[str, int]) -> str:
    """Format the non-zero `counts` as the continuation of a sentence, such as ", 3 skipped, 1 unusable"."""
    return "".join(f", {count:,} {label}" for label, count in counts.items() if count)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in format_table(columns, rows):
        print(line)


def print_records(columns: Sequence[str], records: Iterable[object]) -> None:
    """Print a table of the attributes of `records` that `columns` names."""
    print_table(columns, ([getattr(record, column) for column in columns] for record in records))


def format_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yield the lines of an aligned table. No cell is truncated, since a truncated subject id could be another's id."""
    from rich.cells import cell_len, set_cell_size

    text_rows = map(_escape_row, chain([columns], rows))
    sample_rows = list(islice(text_rows, _WIDTH_SAMPLE_ROWS))
    widths = [max(map(cell_len, column_cells)) for column_cells in zip(*sample_rows, strict=True)]
    for row in chain(sample_rows, text_rows):
        cells = (set_cell_size(cell, max(width, cell_len(cell))) for cell, width in zip(row, widths, strict=True))
        yield "  ".join(cells).rstrip()


def _escape_row(row: Sequence[object]) -> list[str]:
    return ["" if cell is None else escape_control_characters(str(cell)) for cell in row]


@contextmanager
def show_progress_bars() -> Iterator[Progress]:
    """Yield a callback that draws one progress bar for each stage, or does nothing if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return

    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        task_ids: dict[str, progress.TaskID] = {}

        def update_bar(stage: str, completed: int, total: int) -> None:
            if stage not in task_ids:
                task_ids[stage] = bars.add_task(escape_control_characters(stage))
            bars.update(task_ids[stage], completed=completed, total=total)

        yield update_bar
