"""Landmark-based morphing."""

from dataclasses import dataclass

import cv2
import numpy as np

from demorphctl.faces.face import AlignedFace, to_uint8
from demorphctl.faces.regions import build_region_mask, get_face_outline
from demorphctl.morphs.warp import Warp, WarpMethod


@dataclass(frozen=True)
class MorphParameters:
    alpha: float = 0.5
    """The second face's weight in both shape and color."""
    warp_method: WarpMethod = "spline"
    splice: bool = False
    """Whether to keep the first face's hair, ears and background, as a careful attacker does."""
    hairline: float = 0.0
    """The fraction of the forehead that a splice takes from the first face, from 0 to 1."""

    @classmethod
    def sample(cls, rng: np.random.Generator) -> MorphParameters:
        """Draw from the range of common morphing tools: equal weights, or else mostly in favor of the applicant."""
        return cls(
            alpha=0.5 if rng.random() < 0.5 else rng.uniform(0.28, 0.6),
            warp_method="spline" if rng.random() < 0.6 else "delaunay",
            splice=rng.random() < 0.65,
            hairline=rng.random(),
        )


def morph_faces(first: AlignedFace, second: AlignedFace, parameters: MorphParameters) -> AlignedFace:
    """Warp `first` and `second` onto their interpolated landmarks, and blend them."""
    alpha = parameters.alpha
    landmarks = first.landmarks + alpha * (second.landmarks - first.landmarks)
    warp = Warp(landmarks, parameters.warp_method)
    warped_first = warp(first)
    pixels = cv2.addWeighted(warped_first, 1 - alpha, warp(second), alpha, 0)
    if parameters.splice:
        mask = build_region_mask(get_face_outline(landmarks, parameters.hairline), margin=-4)
        pixels = blend_patch(warped_first, pixels, mask)
    return AlignedFace(pixels, landmarks)


def match_mean_color(pixels: np.ndarray, target: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Scale each channel of `pixels` so that its mean under `mask` equals that of `target`."""
    binary_mask = (mask > 0.5).astype(np.uint8)
    gains = (np.array(cv2.mean(target, binary_mask)[:3]) + 1) / (np.array(cv2.mean(pixels, binary_mask)[:3]) + 1)
    return cv2.transform(pixels, np.diag(gains))


def blend_patch(base: np.ndarray, patch: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Match the color of `patch` to `base`, and blend it over `base` with the opacity `mask`."""
    return cv2.blendLinear(match_mean_color(patch, base, mask), base, mask, 1 - mask)


def apply_log_gain(pixels: np.ndarray, log_gain: np.ndarray) -> np.ndarray:
    """Multiply `pixels` by exp(`log_gain`)."""
    return to_uint8(pixels * np.exp(log_gain))
