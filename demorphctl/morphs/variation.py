"""Simulate a second capture of a person, from the measured differences between mated captures."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from demorphctl.faces.face import CROP_SIZE, AlignedFace
from demorphctl.faces.landmarks import LIPS
from demorphctl.faces.regions import build_region_mask, get_face_outline
from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY, load_model
from demorphctl.morphs.blend import apply_log_gain
from demorphctl.morphs.warp import Warp

_SHADING_SIZE = 96
_COMPONENT_COUNT = 16
_LOG_OFFSET = 24
"""Added to pixel values before the logarithm, so that noise in the shadows is not amplified."""


@dataclass(frozen=True)
class CaptureVariationModel:
    """A Gaussian model of the change from a neutral capture to a smiling one.

    In `shape` and `shading`, row 0 is the mean change and the other rows are the principal components. The field names
    are the keys in variation.npz.
    """

    mean_points: np.ndarray
    """Landmarks of the mean face."""
    shape: np.ndarray
    """Landmark displacements."""
    shading: np.ndarray
    """Log ratios of brightness, on the shape `mean_points`."""

    @classmethod
    def fit(cls, pairs: Sequence[tuple[AlignedFace, AlignedFace]]) -> CaptureVariationModel:
        """Fit to `pairs` of a neutral and a smiling capture of one subject."""
        mean_points = np.mean([face.landmarks for pair in pairs for face in pair], axis=0)
        warp = Warp(mean_points)
        # Hair is masked out: it is not a facial change, and would transfer one person's hairline to another.
        mask = build_region_mask(get_face_outline(mean_points, hairline=0.7), margin=-6)[..., None]

        def compute_shading(face: AlignedFace) -> np.ndarray:
            log_brightness = np.log(warp(face) + np.float32(_LOG_OFFSET)) * mask
            return np.asarray(cv2.resize(log_brightness, (_SHADING_SIZE, _SHADING_SIZE), interpolation=cv2.INTER_AREA))

        shape_changes = np.array([smiling.landmarks - neutral.landmarks for neutral, smiling in pairs])
        shading_changes = np.array([compute_shading(smiling) - compute_shading(neutral) for neutral, smiling in pairs])

        # Joint PCA, with shape and shading scaled to equal total variance.
        pair_count = len(pairs)
        features = np.hstack([_normalize_changes(shape_changes), _normalize_changes(shading_changes)])
        left_singular_vectors = np.linalg.svd(features, full_matrices=False).U
        mean_weights = np.full(pair_count, 1 / pair_count)
        component_weights = left_singular_vectors.T[:_COMPONENT_COUNT] / np.sqrt(pair_count - 1)
        weights = np.vstack([mean_weights, component_weights])
        return cls(
            mean_points=mean_points,
            shape=np.tensordot(weights, shape_changes, 1).astype(np.float16),
            shading=np.tensordot(weights, shading_changes, 1).astype(np.float16),
        )

    def save(self, path: Path) -> None:
        np.savez_compressed(path, **asdict(self))

    def simulate_capture(self, face: AlignedFace, rng: np.random.Generator, strength: float = 1.0) -> AlignedFace:
        """Return `face` with another pose and, with probability 2/3, the opposite expression.

        `strength` scales the standard deviation of the principal components.
        """
        mouth_offsets = _center_mouth(face.landmarks) - _center_mouth(self.mean_points)
        smile_score = float(np.vdot(mouth_offsets, _center_mouth(self.shape[0])))
        expression_weight = -np.sign(smile_score) * rng.uniform(0.6, 1.1) if rng.random() < 2 / 3 else 0
        weights = np.r_[expression_weight, strength * rng.standard_normal(len(self.shape) - 1)].astype(np.float32)

        warp = Warp(face.landmarks + np.tensordot(weights, self.shape, 1))
        shading = cv2.resize(np.tensordot(weights, self.shading, 1), (CROP_SIZE, CROP_SIZE))
        log_gain = warp(AlignedFace(shading, self.mean_points))
        return AlignedFace(apply_log_gain(warp(face), log_gain), warp.target_landmarks)


@cache
def load_bundled_variation_model() -> CaptureVariationModel:
    with np.load(load_model(BUNDLED_MODELS_DIRECTORY / "variation").get_file_path("variation.npz")) as arrays:
        return CaptureVariationModel(**{name: array.astype(np.float32) for name, array in arrays.items()})


def _normalize_changes(changes: np.ndarray) -> np.ndarray:
    """Center `changes`, flatten each to a row, and scale the matrix to unit Frobenius norm."""
    centered = (changes - changes.mean(axis=0)).reshape(len(changes), -1)
    return np.asarray(centered / np.linalg.norm(centered))


def _center_mouth(landmarks: np.ndarray) -> np.ndarray:
    return np.asarray(landmarks[LIPS] - landmarks[LIPS].mean(axis=0))
