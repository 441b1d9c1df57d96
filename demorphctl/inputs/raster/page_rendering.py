"""Conversion of one page of an image file to upright 8-bit sRGB with square pixels."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from PIL import TiffImagePlugin as Tiff

from demorphctl.inputs.raster.colour import is_srgb, to_eight_bits, to_srgb

MIN_REDUCED_SIZE = 3000
"""Large images are reduced by an integer factor, to a longer side of at least this. A face on A4 keeps 200 pixels."""

_TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_MAX_PIXEL_ASPECT_RATIO = 4
_SQUARE_PIXEL_TOLERANCE = 0.02

# The libjpeg warnings that indicate synthesized pixels. Others, such as for extraneous bytes, occur in intact files.
_DATA_LOSS_WARNING = re.compile("premature end|bad Huffman code|bad arithmetic code|instead of RST", re.IGNORECASE)

_TIFF_WHITE_IS_ZERO = 0
_TIFF_INTERLEAVED = 1
_JPEG2000_CODESTREAM_START = b"\xff\x4f\xff\x51"
_JPEG2000_BIT_DEPTH_OFFSET = 42  # From the start of the codestream to the first component's bit depth minus one.
_MAX_14_BIT_HIGH_BYTE = 64


@dataclass(frozen=True)
class DecodedPage:
    """Upright 8-bit sRGB `pixels`, and the `scale` that converts their coordinates to the full-size image's."""

    pixels: NDArray[np.uint8]
    scale: float


def render_page(image: Image.Image, data: bytes) -> DecodedPage:
    """Decode the current page of `image`, which Pillow has opened from the file content `data`."""
    full_size = max(image.size)
    profile = image.info.get("icc_profile")
    aspect_ratio = _get_pixel_aspect_ratio(image)
    draft_factor = full_size // MIN_REDUCED_SIZE
    if draft_factor > 1:
        image.draft(None, (max(image.width // draft_factor, 1), max(image.height // draft_factor, 1)))

    jpeg_pixels = _decode_jpeg_strictly(image, data)
    if jpeg_pixels is None:
        image.load()  # For TIFF and HEIC, this applies the orientation and removes its tag.
    transpose = _get_exif_transpose(image)
    if jpeg_pixels is None:
        image = _reduce_bit_depth(image, data)
    elif transpose is None and draft_factor <= 1 and aspect_ratio == 1 and image.mode == "RGB" and is_srgb(profile):
        return DecodedPage(jpeg_pixels, 1.0)
    else:
        image = Image.fromarray(jpeg_pixels).convert(image.mode)

    image = to_srgb(image, profile)
    reduction_factor = max(image.size) // MIN_REDUCED_SIZE
    if reduction_factor > 1:
        image = Image.Image.reduce(image, reduction_factor)  # JPEG 2000 images shadow this method with a property.
    scale = full_size / max(image.size)
    if aspect_ratio != 1:  # The axis with the higher resolution is reduced, so that no image grows beyond the limits.
        width = math.ceil(image.width * min(aspect_ratio, 1))
        height = math.ceil(image.height / max(aspect_ratio, 1))
        image = image.resize((width, height))
    if transpose is not None:
        image = image.transpose(transpose)
    return DecodedPage(np.array(image), scale)


def get_tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    """Return the tags of the current page of `image`, or an empty mapping if it is not a TIFF."""
    return getattr(image, "tag_v2", {})


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the operation that makes `image` upright, or `None` if it needs none."""
    try:
        return _TRANSPOSE_BY_EXIF_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers display a photo with invalid EXIF as it is stored.
        return None


def _get_pixel_aspect_ratio(image: Image.Image) -> float:
    """Return a pixel's width divided by its height, or 1 if the declared resolution is missing or implausible.

    A fax at 200 by 100 dpi has the ratio 0.5.
    """
    tags = get_tiff_tags(image)
    resolution: Any
    if tags:
        resolution = (tags.get(Tiff.X_RESOLUTION), tags.get(Tiff.Y_RESOLUTION))
    else:
        resolution = image.info.get("jfif_density") or image.info.get("dpi") or image.info.get("aspect") or (1, 1)
    x_resolution, y_resolution = resolution
    try:
        ratio = float(y_resolution) / float(x_resolution)
    except TypeError, ValueError, ZeroDivisionError:
        return 1
    if ratio and tags.get(ExifTags.Base.Orientation) in _AXIS_SWAPPING_ORIENTATIONS:  # Loading transposes a TIFF.
        ratio = 1 / ratio
    is_plausible = 1 / _MAX_PIXEL_ASPECT_RATIO <= ratio <= _MAX_PIXEL_ASPECT_RATIO
    return ratio if is_plausible and abs(ratio - 1) > _SQUARE_PIXEL_TOLERANCE else 1


def _decode_jpeg_strictly(image: Image.Image, data: bytes) -> NDArray[np.uint8] | None:
    """Decode the JPEG `data` at the size of `image`, and raise `ValueError` if pixel data is missing.

    Pillow suppresses libjpeg's warnings, so it would return synthesized pixels for the missing part of a face.
    Return `None` if Pillow must decode `image`: it is not an RGB or grey JPEG, or has a defect that loses no pixels.
    """
    if image.format not in ("JPEG", "MPO") or image.mode == "CMYK":
        return None
    try:
        pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(data, min_width=image.width, min_height=image.height)
    except ValueError as error:
        if _DATA_LOSS_WARNING.search(str(error)):
            raise
        return None
    return pixels


def _reduce_bit_depth(image: Image.Image, data: bytes) -> Image.Image:
    """Return the loaded `image` with 8 bits per sample. `data` is decoded again if Pillow has discarded needed bits."""
    if image.mode.startswith(("I", "F")):
        is_inverted = get_tiff_tags(image).get(Tiff.PHOTOMETRIC_INTERPRETATION) == _TIFF_WHITE_IS_ZERO
        grey_image = Image.fromarray(to_eight_bits(np.asarray(image)))
        return ImageOps.invert(grey_image) if is_inverted else grey_image
    if _needs_16_bit_decoding(image, data):
        return _decode_16_bit_colour(data) or image
    return image


def _needs_16_bit_decoding(image: Image.Image, data: bytes) -> bool:
    """Return whether `image` may be 16-bit colour for which the high byte, which Pillow returns, is inadequate.

    That byte is near zero if only 12 of 16 bits are used. For JPEG 2000 it is rounded up, so white overflows to black.
    """
    if image.mode not in ("RGB", "RGBA") or getattr(image, "is_animated", False):
        return False
    if image.format == "JPEG2000":
        bit_depth = (data[data.index(_JPEG2000_CODESTREAM_START) + _JPEG2000_BIT_DEPTH_OFFSET] & 0x7F) + 1
        return bit_depth > 8
    tags = get_tiff_tags(image)
    if image.format not in ("PNG", "PPM") and 16 not in tags.get(Tiff.BITSPERSAMPLE, ()):
        return False
    if tags.get(Tiff.PLANAR_CONFIGURATION, _TIFF_INTERLEAVED) != _TIFF_INTERLEAVED:
        return False  # OpenCV decodes planar images incorrectly.
    return bool(np.max(image.getextrema()[:3]) <= _MAX_14_BIT_HIGH_BYTE)


def _decode_16_bit_colour(data: bytes) -> Image.Image | None:
    """Decode `data` with OpenCV and scale it to 8 bits. Return `None` if it is not 16-bit RGB or RGBA."""
    import cv2

    samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None or samples.dtype != np.uint16 or samples.shape[2:] not in ((3,), (4,)):
        return None
    image = Image.fromarray(to_eight_bits(samples[..., 2::-1]))  # BGR to RGB.
    if samples.shape[2] == 4:
        image.putalpha(Image.fromarray(to_eight_bits(samples[..., 3])))
    return image
