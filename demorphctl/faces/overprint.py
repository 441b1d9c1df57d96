"""Remove the colored lines of a security laminate or a stamp from an aligned crop."""

import cv2
import numpy as np

from demorphctl.faces.face import AlignedFace

_MEDIAN_WINDOW_SIZE = 9
"""In pixels: more than twice the width of a line, and less than that of the lips or an iris."""

# Differences from the local median, in 8-bit levels. A line has clear chroma, or faint chroma and higher luma.
_DETECTION_CHROMA_DIFFERENCE = 7
_CLEAR_CHROMA_DIFFERENCE = 4
_FAINT_CHROMA_DIFFERENCE = 2
_LUMA_DIFFERENCE = 6

_MIN_COVERAGE = 0.06
"""Fraction of the crop's center that lines must cover. No `dev` photo without an overprint reaches it."""


def remove_overprint(face: AlignedFace) -> AlignedFace:
    """Return `face` with its overprint inpainted, or `face` itself if it has none."""
    ycrcb = cv2.cvtColor(face.pixels, cv2.COLOR_RGB2YCrCb)
    if not _has_overprint(ycrcb):
        return face
    difference = ycrcb.astype(np.int16) - cv2.medianBlur(ycrcb, _MEDIAN_WINDOW_SIZE)
    chroma_difference = np.abs(difference[..., 1:]).max(axis=2)
    is_clear_line = chroma_difference > _CLEAR_CHROMA_DIFFERENCE
    is_faint_line = (chroma_difference > _FAINT_CHROMA_DIFFERENCE) & (difference[..., 0] > _LUMA_DIFFERENCE)
    line_mask = (is_clear_line | is_faint_line).astype(np.uint8)
    return face.with_pixels(cv2.inpaint(face.pixels, line_mask, 2, cv2.INPAINT_NS))


def _has_overprint(ycrcb: np.ndarray) -> bool:
    # At half resolution the median window is 5 pixels, for which OpenCV has a much faster implementation.
    center = np.ascontiguousarray(ycrcb[56:216:2, 64:192:2])
    chroma_difference = cv2.absdiff(center, cv2.medianBlur(center, 5))[..., 1:].max(axis=2)
    return bool((chroma_difference > _DETECTION_CHROMA_DIFFERENCE).mean() >= _MIN_COVERAGE)
