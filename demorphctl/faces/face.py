"""`AlignedFace`, the representation of a face that all later stages share."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from demorphctl.faces.landmarks import ARCFACE_TEMPLATE, LANDMARK_COUNT

CROP_SIZE = 256
CROP_LANDMARKS = np.array(ARCFACE_TEMPLATE) * 2 + (16.5, 8.5)
"""Positions of the eyes, nose and mouth corners in an aligned crop: ArcFace's at twice the scale, with a margin."""

FILL_GREY = 200
"""The grey level of pixels for which there is no image data."""

_LANDMARK_DTYPE = np.dtype("<f4")
_LANDMARK_BYTE_COUNT = LANDMARK_COUNT * 2 * _LANDMARK_DTYPE.itemsize
_STORED_JPEG_QUALITY = 95


@dataclass(frozen=True, eq=False)
class AlignedFace:
    pixels: np.ndarray
    """The *aligned crop*: upright 256 x 256 RGB, aligned to `CROP_LANDMARKS`."""
    landmarks: np.ndarray
    """The face mesh in the crop's coordinates, 468 x 2."""

    def with_pixels(self, pixels: np.ndarray) -> AlignedFace:
        """Return a face with the same landmarks and with `pixels` as its crop."""
        return AlignedFace(pixels, self.landmarks)

    def to_bytes(self) -> bytes:
        """Serialize the landmarks as little-endian float32, followed by the crop as a JPEG."""
        return self.landmarks.astype(_LANDMARK_DTYPE).tobytes() + encode_jpeg(self.pixels, _STORED_JPEG_QUALITY)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        pixels = decode_jpeg(data[_LANDMARK_BYTE_COUNT:])
        landmarks = np.frombuffer(data[:_LANDMARK_BYTE_COUNT], _LANDMARK_DTYPE).reshape(-1, 2)
        return cls(pixels, landmarks)


def encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def decode_jpeg(data: bytes) -> np.ndarray:
    """Decode `data` that `encode_jpeg` wrote. Untrusted files must be decoded by `demorphctl.inputs` instead."""
    return np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB))


def to_uint8(values: np.ndarray) -> np.ndarray:
    """Round `values` and clip them to 0..255."""
    return np.asarray(np.clip(values + 0.5, 0, 255), np.uint8)
