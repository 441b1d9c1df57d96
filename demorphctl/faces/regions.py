"""Regions of an aligned crop: the face's outline, soft masks and the inner face."""

import cv2
import numpy as np

from demorphctl.faces.face import CROP_SIZE, AlignedFace
from demorphctl.faces.landmarks import OVAL

INNER_MARGIN = -14
"""The inner face's margin from the outline, in pixels. A splice's seam and a headscarf's edge both lie outside it."""
BACKGROUND_GREY = 110
"""Dark enough to contrast with the face's outline. On `dev` morphs, a lighter background made recognition harder."""
_FOREHEAD_FRACTION = 0.18
_MASK_DOWNSCALE = 4
_SUBPIXEL_BITS = 4


def get_face_outline(landmarks: np.ndarray, hairline: float = 0) -> np.ndarray:
    """Return the outline of the face, 36 x 2. `hairline`, from 0 to 1, is the fraction of the forehead to exclude."""
    x, y = landmarks[OVAL].T
    return np.column_stack([x, y.clip(y.min() + hairline * _FOREHEAD_FRACTION * np.ptp(y))])


def build_region_mask(points: np.ndarray, margin: float) -> np.ndarray:
    """Return a soft 256 x 256 mask in 0..1 of the convex hull of `points`, dilated by `margin` pixels.

    A negative `margin` erodes the hull.
    """
    offsets = points - points.mean(axis=0)
    dilated_points = points + margin * offsets / np.linalg.norm(offsets, axis=1, keepdims=True)
    mask_points = (dilated_points + 0.5) / _MASK_DOWNSCALE - 0.5
    hull = cv2.convexHull((mask_points * 2**_SUBPIXEL_BITS).astype(np.int32))
    mask = np.zeros((CROP_SIZE // _MASK_DOWNSCALE,) * 2, np.uint8)
    cv2.fillConvexPoly(mask, hull, 255, cv2.LINE_8, _SUBPIXEL_BITS)
    return cv2.resize(cv2.GaussianBlur(mask.astype(np.float32) / 255, (0, 0), 1.1), (CROP_SIZE, CROP_SIZE))


def mask_outer_face(face: AlignedFace) -> AlignedFace:
    """Fill the hair, ears, forehead and jaw of `face` with its mean color. In a splice they are one contributor's."""
    mask = build_region_mask(get_face_outline(face.landmarks, hairline=1), INNER_MARGIN)
    mean_color = cv2.mean(face.pixels, (mask > 0.5).astype(np.uint8))[:3]
    fill = np.full_like(face.pixels[:1], mean_color).repeat(CROP_SIZE, axis=0)
    return face.with_pixels(cv2.blendLinear(face.pixels, fill, mask, 1 - mask))


def replace_background(face: AlignedFace) -> np.ndarray:
    """Return the crop with grey outside the face. A morph has no data on the hidden contributor's hair or ears."""
    mask = cv2.GaussianBlur(build_region_mask(get_face_outline(face.landmarks), margin=0), (0, 0), 2)
    return cv2.blendLinear(face.pixels, np.full_like(face.pixels, BACKGROUND_GREY), mask, 1 - mask)
