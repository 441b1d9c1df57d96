"""*Display images* for examiners: aligned like a crop, but including hair and ears, at the source's resolution."""

import cv2
import numpy as np

from demorphctl.faces.face import CROP_SIZE, FILL_GREY, encode_jpeg

MAX_STORED_DISPLAY_SIZE = 1536
"""The largest size stored for a portrait. The eyes are then 280 pixels apart, as in a passport photo at 800 dpi."""
_MARGIN = 64
"""Added on each side of the aligned crop, in crop pixels."""
_FRAME_SIZE = CROP_SIZE + 2 * _MARGIN
_JPEG_QUALITY = 92


def render_display_image(image: np.ndarray, crop_transform: np.ndarray, max_size: int = 4096) -> bytes:
    """Return a square JPEG of at most `max_size` pixels, of the face in `image` that `crop_transform` aligns.

    The area outside `image` is grey, since a replicated border could be mistaken for a facial feature.
    """
    size = round(_FRAME_SIZE / np.hypot(*crop_transform[0, :2]))
    translation = np.c_[np.zeros((2, 2)), (_MARGIN + 0.5,) * 2]
    transform = (crop_transform + translation) * size / _FRAME_SIZE
    transform[:, 2] -= 0.5
    pixels = cv2.warpAffine(image, transform, (size, size), flags=cv2.INTER_CUBIC, borderValue=(FILL_GREY,) * 3)
    if size > max_size:
        pixels = cv2.resize(pixels, (max_size, max_size), interpolation=cv2.INTER_AREA)
    return encode_jpeg(pixels, _JPEG_QUALITY)


def render_display_image_from_crop(aligned_crop: np.ndarray) -> bytes:
    """Return `aligned_crop` padded to the frame of a display image, for a face whose source image is not stored."""
    padding = ((_MARGIN, _MARGIN), (_MARGIN, _MARGIN), (0, 0))
    return encode_jpeg(np.pad(aligned_crop, padding, constant_values=FILL_GREY), _JPEG_QUALITY)
