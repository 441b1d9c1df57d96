"""Conversion of a photo file in any supported format to the pixels that an image viewer displays."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demorphctl.errors import InfrastructureError, Reason, UnusablePhotoError
from demorphctl.inputs.containers.container_formats import detect_container_format
from demorphctl.inputs.containers.face_records import make_record_error
from demorphctl.inputs.generated_images import is_generated_image
from demorphctl.inputs.limits import MAX_NESTING_DEPTH
from demorphctl.inputs.photo_files import read_photo_bytes, validate_file_size
from demorphctl.inputs.raster.image_formats import is_image
from demorphctl.inputs.raster.page_decoding import decode_pages
from demorphctl.inputs.raster.page_rendering import MIN_REDUCED_SIZE, DecodedPage
from demorphctl.inputs.raster.pdf import is_pdf, render_pdf_pages
from demorphctl.inputs.raster.pixel_budget import PixelBudget

_MAX_CELL_ASPECT_RATIO = 3


def read_image(path: Path, *, allow_generated: bool = False) -> NDArray[np.uint8]:
    """Read the file at `path` and decode it with `decode_image`."""
    return decode_image(read_photo_bytes(path), allow_generated=allow_generated)


def decode_image(data: bytes, *, allow_generated: bool = False) -> NDArray[np.uint8]:
    """Decode `data` to upright 8-bit sRGB pixels of shape (height, width, 3).

    Raise `UnusablePhotoError` if `data` is invalid, or is a generated reconstruction and `allow_generated` is false.
    """
    pixels, _ = decode_image_with_scale(data, allow_generated=allow_generated)
    return pixels


def decode_image_with_scale(data: bytes, *, allow_generated: bool = False) -> tuple[NDArray[np.uint8], float]:
    """Return the pixels of `decode_image`, and the factor that converts their coordinates to the full-size image's."""
    validate_file_size(len(data))
    try:
        pages = _decode_file(data, PixelBudget(), allow_generated)
        page = _combine_pages(pages)
    except MemoryError as error:
        raise InfrastructureError(
            f"Memory ran out while decoding a photo of {len(data):,} bytes; free some, or lower --jobs."
        ) from error
    return page.pixels, page.scale


def _decode_file(data: bytes, budget: PixelBudget, allow_generated: bool, depth: int = 0) -> list[DecodedPage]:
    """Return the pages of an image or PDF, or of all files in a container. `depth` counts enclosing containers."""
    if not allow_generated and is_generated_image(data):
        raise UnusablePhotoError(Reason.GENERATED_IMAGE, "This is a generated reconstruction, not a photograph.")
    container_format = detect_container_format(data) if depth <= MAX_NESTING_DEPTH else None
    if container_format is None:
        if is_pdf(data) and not is_image(data):
            return [DecodedPage(pixels, 1.0) for pixels in render_pdf_pages(data, budget)]
        return decode_pages(data, budget)

    pages = []
    for inner_file in container_format.extract_files(data):
        try:
            pages += _decode_file(inner_file, budget, allow_generated, depth + 1)
        except UnusablePhotoError as error:
            if error.reason is not Reason.NOT_AN_IMAGE or container_format.unknown_files == "raise":
                raise
            if container_format.unknown_files == "bad_record":
                raise make_record_error("its image is in no known format") from None
    if not pages:
        raise UnusablePhotoError(Reason.NOT_AN_IMAGE, f"The {container_format.name} contains no image.")
    return pages


def _combine_pages(pages: list[DecodedPage]) -> DecodedPage:
    """Arrange the distinct `pages` in one grid, so that face detection covers every page.

    All cells have the same size: a second portrait that is stored smaller must not be classified as a ghost image.
    """
    distinct_pages: list[DecodedPage] = []
    for page in pages:
        if not any(np.array_equal(page.pixels, earlier.pixels) for earlier in distinct_pages):
            distinct_pages.append(page)
    if len(distinct_pages) == 1:
        return distinct_pages[0]

    cell_height = min(max(page.pixels.shape[0] for page in distinct_pages), MIN_REDUCED_SIZE)
    cell_width = min(max(page.pixels.shape[1] for page in distinct_pages), MIN_REDUCED_SIZE)
    # A banner must not make the grid too thin to be examined.
    cell_width = min(cell_width, _MAX_CELL_ASPECT_RATIO * cell_height)
    cell_height = min(cell_height, _MAX_CELL_ASPECT_RATIO * cell_width)
    column_count = math.ceil(math.sqrt(len(distinct_pages)))
    row_count = math.ceil(len(distinct_pages) / column_count)
    grid = Image.new("RGB", (column_count * cell_width, row_count * cell_height), "white")
    for index, page in enumerate(distinct_pages):
        image = Image.fromarray(page.pixels)
        scale = min(cell_width / image.width, cell_height / image.height)
        size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
        row, column = divmod(index, column_count)
        grid.paste(image.resize(size), (column * cell_width, row * cell_height))
    return DecodedPage(np.array(grid), 1.0)
