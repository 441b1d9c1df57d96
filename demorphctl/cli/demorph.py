"""`demorph`. It needs no workspace and no gallery."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from demorphctl.cli.console import escape_control_characters
from demorphctl.cli.options import Device
from demorphctl.errors import ExitCode

log = logging.getLogger(__name__)
app = typer.Typer()


@app.command("demorph")
def demorph_photos(
    photos: Annotated[list[Path], typer.Argument(metavar="PHOTO...", help="Morphs, or directories of them.")],
    output: Annotated[Path, typer.Option(metavar="DIRECTORY", help="Each photo gets a new subdirectory here.")],
    reference: Annotated[
        Path | None, typer.Option(metavar="PHOTO", help="Another photo of one contributor: draw the other one.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME|DIR", help="A demorpher. Default: the bundled one for the mode.")
    ] = None,
    separation: Annotated[
        float | None,
        typer.Option(metavar="0..1", help="How far apart a `standard` model draws the faces. Default: the model's."),
    ] = None,
    device: Device = None,
) -> None:
    """Draw the faces behind each morph, with a contact sheet, and print their paths. It needs no workspace."""
    from demorphctl.demorphing.batch import demorph_files
    from demorphctl.demorphing.photo_demorpher import PhotoDemorpher

    demorpher = PhotoDemorpher(reference, model, device, separation)
    exit_code = ExitCode.OK
    for result in demorph_files(demorpher, photos, output):
        if isinstance(result, Path):
            print(escape_control_characters(str(result)), flush=True)
        else:
            log.error("%s", result)
            exit_code = result.exit_code
    raise typer.Exit(exit_code)
