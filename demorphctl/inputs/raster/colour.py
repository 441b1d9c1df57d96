"""Conversion of any bit depth, colour space and transparency to 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

_GREY_MODES = ("1", "L", "LA", "La")
_BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32)


def to_eight_bits(samples: NDArray[np.generic]) -> NDArray[np.uint8]:
    """Scale `samples` to 0..255 from the smallest bit depth that holds their maximum.

    Scanners store 10, 12 or 14 bits in 16-bit files without declaring it, so the declared depth gives a black image.
    """
    values = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    max_value = float(values.max())
    if samples.dtype.kind == "f" and max_value < 2:
        white_level = 1.0
    else:
        white_level = next((2.0**bits - 1 for bits in _BIT_DEPTHS if max_value < 2**bits), max_value)
    values *= 255 / white_level
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)


def is_srgb(profile: bytes | None) -> bool:
    """Return whether RGB pixels with the ICC `profile` need no conversion."""
    return not profile or _build_transform(profile, "RGB") is None


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert `image` from the ICC `profile` to sRGB, and composite it onto white if it has transparency."""
    if image.mode in _GREY_MODES:
        mode = "L"
    elif image.mode == "CMYK":
        mode = "CMYK"
    else:
        mode = "RGB"
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode != mode:
        image = image.convert(mode)

    transform = _build_transform(profile, mode) if profile else None
    if transform is not None:
        image = transform.apply(image)
    elif mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


@lru_cache(maxsize=8)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `profile` to sRGB for images in `mode`.

    Return `None` if `profile` is invalid, as viewers ignore such profiles, or is equivalent to sRGB, as most are.
    """
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        colour_grid = (np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8)
        transformed = np.asarray(transform.apply(Image.fromarray(colour_grid)), dtype=int)
        if np.abs(transformed - colour_grid).max() <= 1:
            return None
    return transform
