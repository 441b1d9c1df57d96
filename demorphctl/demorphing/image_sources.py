"""Conversion of a path, a Pillow image or an array to the pixels that the face detector takes."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from demorphctl.errors import InputError, Reason, UnusablePhotoError
from demorphctl.inputs.decoding import read_image
from demorphctl.inputs.generated_images import is_generated_image
from demorphctl.inputs.limits import MAX_PIXELS
from demorphctl.inputs.raster.page_rendering import render_page

type ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray


def read_pixels(source: ImageSource) -> np.ndarray:
    """Return `source` as upright 8-bit sRGB. An array must be uint8, and grey, RGB or RGBA."""
    if isinstance(source, str | os.PathLike):
        return read_image(Path(source))
    if isinstance(source, np.ndarray):
        return _render_image(_convert_array(source))
    if isinstance(source, Image.Image):
        return _render_image(source)
    raise InputError(f"An image must be a path, a Pillow image or a NumPy array, not a {type(source).__name__}.")


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            "An image array must have dtype=uint8 and the shape (height, width), (height, width, 3) or "
            f"(height, width, 4), but this one has dtype={array.dtype} and shape={array.shape}."
        )
    return Image.fromarray(array)


def _render_image(image: Image.Image) -> np.ndarray:
    size = f"{image.width:,} x {image.height:,} pixels"
    if not image.width or not image.height:
        raise UnusablePhotoError(Reason.EMPTY_FILE, f"The image has {size}.")
    if image.width * image.height > MAX_PIXELS:
        raise UnusablePhotoError(Reason.TOO_MANY_PIXELS, f"The image has {size}, and the limit is {MAX_PIXELS:,}.")
    if any(isinstance(value, bytes) and is_generated_image(value) for value in image.info.values()):
        raise UnusablePhotoError(Reason.GENERATED_IMAGE, "This is a generated reconstruction, not a photograph.")
    # The copy has no file format, so only its pixels, colour profile and orientation are read.
    return render_page(image.copy(), b"").pixels
