"""Output of results as a JSON file, one CSV file for each table, and a self-contained HTML page."""

from base64 import b64encode
from pathlib import Path

import jinja2

from demorphctl.evaluation.results.document import EvaluationResults, ResultTable
from demorphctl.evaluation.results.plots import render_data_url
from demorphctl.files import open_atomic, write_atomic
from demorphctl.inputs.tabular.table_io import write_csv

PAGE_TEMPLATE_PATH = Path(__file__).with_name("page.html")


def write_results(results: EvaluationResults, output_directory: Path, stem: str) -> Path:
    """Write STEM.json, STEM-TABLE.csv and STEM.html to `output_directory`, and return the path of the HTML page.

    The page is written last, so that a failure in plotting does not lose the numbers.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    write_atomic(output_directory / f"{stem}.json", results.model_dump_json(indent=1).encode())
    for table in results.tables:
        _write_table_csv(table, output_directory / f"{stem}-{table.name}.csv")
    source = PAGE_TEMPLATE_PATH.read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    page_path = output_directory / f"{stem}.html"
    page = template.render(results=results, render_data_url=render_data_url, b64encode=b64encode)
    write_atomic(page_path, page.encode())
    return page_path


def _write_table_csv(table: ResultTable, path: Path) -> None:
    """Write `table` in long format, with one CSV row for each estimate."""
    rows = (
        [*row.keys.values(), measure, estimate.value, estimate.low, estimate.high, estimate.note]
        for row in table.rows
        for measure, estimate in row.figures.items()
    )
    with open_atomic(path) as file:
        write_csv(file, [*table.rows[0].keys, "measure", "value", "low", "high", "note"], rows)
