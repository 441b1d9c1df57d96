"""The `demorph` command's loop over photo files."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from demorphctl.demorphing.photo_demorpher import PhotoDemorpher
from demorphctl.errors import InputError, UnusablePhotoError
from demorphctl.inputs.file_listing import escape_filename, find_files

_MAX_NAME_BYTES = 240
"""File systems allow 255, and a numeric suffix may be appended."""


def demorph_files(
    demorpher: PhotoDemorpher, paths: Sequence[Path], output_directory: Path
) -> Iterator[Path | InputError]:
    """Demorph each photo in `paths`, or in the directories among them, into its own directory in `output_directory`.

    Yield the path of each file written, and an error for each input that is unusable.
    """
    existing_paths = []
    for path in paths:
        if os.path.lexists(path):
            existing_paths.append(path)
        else:
            yield InputError(f"{escape_filename(path)}: There is no such file.")
    listing = find_files(existing_paths)
    yield from map(InputError, listing.problems)
    if existing_paths and not listing.files:
        yield InputError(f"There are no photos in {', '.join(map(escape_filename, existing_paths))}.")
    for file in listing.files:
        try:
            result = demorpher.demorph_photo(file.path)
        except UnusablePhotoError as error:
            yield InputError(f"{file.name}: {error} ({error.reason})")
        else:
            yield from result.save_images(output_directory, build_directory_name(file.name))


def build_directory_name(photo_name: str) -> str:
    """Return the relative path `photo_name` without its suffix, in a form that cannot leave the output directory."""
    path = PurePosixPath(photo_name.lstrip("/"))
    parts = (part.lstrip(".") or "photo" for part in (*path.parent.parts, path.stem))
    return "/".join(part.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") for part in parts)
