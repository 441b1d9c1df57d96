"""Similarity transforms that align a face to target landmarks. A *transform* is a 2 x 3 affine matrix."""

import cv2
import numpy as np

MIN_SAMPLING_SCALE = 0.65
"""Bilinear sampling aliases below this scale."""


def estimate_similarity_transform(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the least-squares rotation, scale and translation from the points `source` to the points `target`."""
    # With points as complex numbers, rotation and scale are one complex factor.
    source_complex = source @ np.array([1, 1j])
    target_complex = target @ np.array([1, 1j])
    centered = source_complex - source_complex.mean()
    factor = np.vdot(centered, target_complex) / np.vdot(centered, centered)
    translation = target_complex.mean() - factor * source_complex.mean()
    return np.array([[factor.real, -factor.imag, translation.real], [factor.imag, factor.real, translation.imag]])


def transform_points(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    return np.asarray(points @ transform[:, :2].T + transform[:, 2], np.float32)


def warp_crop(image: np.ndarray, transform: np.ndarray, size: int) -> np.ndarray:
    """Warp `image` by `transform` into a crop of `size` x `size` pixels, supersampling if that reduces it much."""
    factor = int(np.ceil(MIN_SAMPLING_SCALE / np.hypot(*transform[0, :2])))
    supersampled = transform * factor
    supersampled[:, 2] += (factor - 1) / 2
    crop = cv2.warpAffine(image, supersampled, (size * factor, size * factor), borderMode=cv2.BORDER_REPLICATE)
    return crop if factor == 1 else cv2.resize(crop, (size, size), interpolation=cv2.INTER_AREA)
