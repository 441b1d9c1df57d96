"""`search`, `rings` and `stats`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from demorphctl.cli.console import show_progress_bars
from demorphctl.cli.context import build_selection, open_workspace
from demorphctl.cli.options import Batches, Cases, Device, Format, Home, Output, Since, Subject, Until
from demorphctl.cli.output import open_output, resolve_output_format, write_records, write_table
from demorphctl.text import format_count

log = logging.getLogger(__name__)
app = typer.Typer()


@app.command("search")
def search_face(
    photo: Annotated[Path, typer.Argument(help="A photo of the person.")],
    output_format: Format = None,
    output: Output = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """List the subjects and the past cases in which a face may appear, without enrolling it."""
    from demorphctl.investigation.face_search import Appearance, search

    resolved_format = resolve_output_format(output_format, output)
    with open_workspace(home, device=device) as workspace, open_output(workspace, output) as file:
        with show_progress_bars() as progress:
            appearances = search(workspace, photo, progress)
        records = [appearance.model_dump() for appearance in appearances]
        write_records(file, resolved_format, list(Appearance.model_fields), records)
    if appearances:
        log.info("Each is a reason to look, not an identification.")
    else:
        log.info("Nobody passes the thresholds.")


@app.command("rings")
def list_rings(
    batches: Batches = None,
    cases: Cases = None,
    subject: Subject = None,
    since: Since = None,
    until: Until = None,
    output_format: Format = None,
    output: Output = None,
    faces: Annotated[
        Path | None, typer.Option(metavar="DIRECTORY", help="Draw each shared hidden face here, from all its cases.")
    ] = None,
    home: Home = None,
) -> None:
    """List the cases that one person, or one hidden face, ties together. Options choose rings by a case in them."""
    from demorphctl.investigation.case_linking import CaseLink, find_rings
    from demorphctl.investigation.pooled_faces import iter_pooled_faces

    selection = build_selection(batches, cases, subject, since, until)
    resolved_format = resolve_output_format(output_format, output)
    with open_workspace(home) as workspace, open_output(workspace, output) as file:
        if faces is not None:
            workspace.validate_output_path(faces)
            faces.mkdir(parents=True, exist_ok=True)
        with show_progress_bars() as progress:
            links = find_rings(workspace, selection, progress)
        if faces is not None:
            for label, jpeg in iter_pooled_faces(workspace, links):
                face_path = faces / f"{label.replace(' ', '-')}.jpg"
                with open_output(workspace, face_path) as face_file:
                    face_file.write(jpeg)
                log.info("Drew %s: %s", label, face_path)
        write_records(file, resolved_format, list(CaseLink.model_fields), [link.model_dump() for link in links])
    ring_count = len({link.ring for link in links})
    case_count = len({link.case_id for link in links})
    log.info("Found %s, of %s.", format_count(ring_count, "ring"), format_count(case_count, "case"))


@app.command("stats")
def show_statistics(
    since: Since = None,
    until: Until = None,
    batches: Batches = None,
    output_format: Format = None,
    output: Output = None,
    home: Home = None,
) -> None:
    """Count cases, outcomes, alerts and examiners' findings by month."""
    from demorphctl.investigation.case_statistics import STATISTICS_COLUMNS, read_stats

    selection = build_selection(batches, since=since, until=until)
    resolved_format = resolve_output_format(output_format, output)
    with open_workspace(home) as workspace, open_output(workspace, output) as file:
        months = read_stats(workspace, selection)
        if resolved_format == "table":
            # Transposed, since a terminal is too narrow for this many columns.
            header, *rows = ([column, *(month[column] for month in months)] for column in STATISTICS_COLUMNS)
            write_table(file, list(map(str, header)), rows)
        else:
            write_records(file, resolved_format, STATISTICS_COLUMNS, months)
