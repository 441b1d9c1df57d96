"""Decoding of all pages of one image file within the size limits, and classification of decoder errors."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin
from PIL import TiffImagePlugin as Tiff

from demorphctl.errors import Reason, UnusablePhotoError
from demorphctl.inputs.limits import MAX_PAGES, MIB
from demorphctl.inputs.raster.image_formats import ImageFormat, detect_image_format
from demorphctl.inputs.raster.page_rendering import DecodedPage, get_tiff_tags, render_page
from demorphctl.inputs.raster.pixel_budget import PixelBudget, make_pixel_limit_error

# Pillow warns about unusual metadata, and about sizes that `PixelBudget` checks. Under cron, stderr output is mailed.
warnings.filterwarnings("ignore", module=r"PIL\.")
# Pillow's built-in reader of uncompressed TIFF decodes planar 16-bit images incorrectly.
Tiff.READ_LIBTIFF = True
# This limit also applies to ICC profiles, and a printer's profile decompresses to several MiB.
PngImagePlugin.MAX_TEXT_CHUNK = 16 * MIB

_TIFF_PREVIEW_OR_MASK_FLAGS = 0b101
_DECODER_BYTES_PER_PIXEL = 16
_MIN_DECODER_BYTES = 256 * MIB


def decode_pages(data: bytes, budget: PixelBudget) -> list[DecodedPage]:
    """Decode every visible page of the image file `data`. Each page is added to `budget` before it is decoded."""
    image_format = detect_image_format(data)
    if image_format.repair is not None:
        data = image_format.repair(data)
    if image_format.register_plugin is not None:
        image_format.register_plugin()
    with (
        _translate_decoder_errors(image_format, data, budget),
        Image.open(io.BytesIO(data), formats=[image_format.pillow_plugin]) as image,
    ):
        return [render_page(page, data) for page in _iter_visible_pages(image, budget)]


@contextmanager
def _translate_decoder_errors(image_format: ImageFormat, data: bytes, budget: PixelBudget) -> Iterator[None]:
    """Convert a decoder's exception to `UnusablePhotoError` or `MemoryError`.

    Decoders raise arbitrary exception types for an invalid file, and the same types when an allocation fails.
    """
    try:
        yield
    except UnusablePhotoError, MemoryError, ImportError:
        raise
    except Image.DecompressionBombError as error:
        raise make_pixel_limit_error() from error
    except Exception as error:
        if image_format.is_truncated(data):
            raise UnusablePhotoError(Reason.TRUNCATED_IMAGE, f"The {image_format.name} file ends too early.") from error
        # Raises MemoryError if the decoder's allocation may have failed. The memory is reserved but never accessed.
        np.empty(max(_DECODER_BYTES_PER_PIXEL * budget.pixel_count, _MIN_DECODER_BYTES), np.uint8)
        raise UnusablePhotoError(
            Reason.CORRUPT_IMAGE, f"The {image_format.name} file is damaged, or in a variant that cannot be decoded."
        ) from error


def _iter_visible_pages(image: Image.Image, budget: PixelBudget) -> Iterator[Image.Image]:
    """Yield `image` positioned at each page that is not a preview or mask."""
    budget.consume(*image.size)
    # The additional images of an MPO are previews, depth maps or stereo views, which viewers do not display.
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        yield image
        return
    initial_index = image.tell()
    visible_indices = []
    for index in range(MAX_PAGES + 1):
        try:
            image.seek(index)
        except EOFError:
            break
        if index != initial_index:
            budget.consume(*image.size)
        if not get_tiff_tags(image).get(ExifTags.Base.NewSubfileType, 0) & _TIFF_PREVIEW_OR_MASK_FLAGS:
            visible_indices.append(index)
    for index in visible_indices or [initial_index]:
        image.seek(index)
        yield image
