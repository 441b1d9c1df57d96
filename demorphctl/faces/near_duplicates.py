"""Distinguish two copies of one image from two captures of one person."""

import cv2
import numpy as np

from demorphctl.faces.face import AlignedFace
from demorphctl.faces.regions import build_region_mask, get_face_outline

NEAR_DUPLICATE_CORRELATION = 0.975
"""Threshold on `compute_detail_correlation`. On `dev` trials, copies at 30% of the size and JPEG quality 60 score above
0.98, whereas other captures of the person, and morphs of them, score below 0.96."""
_ECC_TERMINATION = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 1e-3)


def compute_detail_correlation(face: AlignedFace, aligned_crop: np.ndarray) -> float:
    """Return the correlation of the band-pass images of `face` and `aligned_crop`, after affine registration.

    It is 1 for the same image. Another capture differs in pose and expression, which no affine transform corrects.
    """
    mask = (build_region_mask(get_face_outline(face.landmarks), margin=0)[::2, ::2] > 0.5).astype(np.uint8)
    first = _extract_detail(face.pixels)
    second = _extract_detail(aligned_crop)
    identity = np.eye(2, 3, dtype=np.float32)
    try:
        correlation, _ = cv2.findTransformECC(first, second, identity, cv2.MOTION_AFFINE, _ECC_TERMINATION, mask, 1)
    except cv2.error:  # The registration did not converge: the images are uncorrelated.
        return 0.0
    return float(correlation)


def _extract_detail(aligned_crop: np.ndarray) -> np.ndarray:
    grey = cv2.pyrDown(cv2.cvtColor(aligned_crop, cv2.COLOR_RGB2GRAY).astype(np.float32))
    return np.asarray(cv2.GaussianBlur(grey, (0, 0), 0.8) - cv2.GaussianBlur(grey, (0, 0), 3))
