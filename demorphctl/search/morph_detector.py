"""Single-image morphing attack detection (S-MAD), for photos and portraits whose contributors may not be enrolled.

Averaging two faces attenuates their individual traits: the embedding norm, the skin's contrast and the left-right
asymmetry. Low image quality attenuates them too, but uniformly, whereas a morph preserves the edges that both faces
share and the head that it is spliced into. A small network separates the two patterns.
"""

from dataclasses import asdict, dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from demorphctl.faces.face import AlignedFace
from demorphctl.faces.landmarks import CONTROL_POINTS
from demorphctl.models.manifest import Model
from demorphctl.morphs.variation import load_bundled_variation_model
from demorphctl.morphs.warp import Warp, apply_flow

_BLUR_SIGMAS = (0.7, 1.4, 2.8, 5.6)
"""In pixels. Each frequency band is the difference of two consecutive blurs; the first uses the unblurred crop."""
_SYMMETRY_BANDS = slice(1, 3)
"""The bands whose left-right correlation is a feature."""
_GRID_SIZE = 10
"""The number of cells across an aligned crop. A cell is about as wide as an eye."""
_INTENSITY_OFFSET = np.float32(20)
"""Added to a pixel value before its logarithm is taken."""
_ENERGY_EPSILON = 1e-6
"""Added to an energy before a logarithm or division, because cells of a white background have none."""
_MONOCHROME_OFFSET = 3.9
"""The detector was trained on colour photos, and scores old monochrome ones this much too high on the `dev` trials."""
_MIN_COLOUR_RATIO = 0.035
"""The ratio of the second to the first singular value of a face's RGB values. It is above 0.06 for colour photos, and
below 0.02 for tinted ones."""


@dataclass(frozen=True)
class SingleImageMorphDetector:
    """A perceptron with one hidden ReLU layer, trained by export/recipes/blending.py.

    The field names are the array names in blending.npz.
    """

    hidden: np.ndarray
    """Shape (features + 1, units). The last row is the bias."""
    output: np.ndarray
    """Shape (units + 1,). The last element is the bias."""

    @classmethod
    def load(cls, model: Model) -> Self:
        with np.load(model.get_file_path("blending.npz")) as arrays:
            return cls(**arrays)

    def save(self, path: Path) -> None:
        np.savez_compressed(path, **asdict(self))

    def score(self, face: AlignedFace, embedding_norm: float) -> float:
        """Return the log-odds that `face`, with its `embedding_norm`, is a morph, for a prior probability of 0.5."""
        features = extract_morph_features(face, embedding_norm)
        activations = (np.r_[features, 1] @ self.hidden).clip(0)
        log_odds = float(np.r_[activations, 1] @ self.output)
        return log_odds - _MONOCHROME_OFFSET if is_monochrome(face) else log_odds


def extract_morph_features(face: AlignedFace, embedding_norm: float) -> np.ndarray:
    """Return the detector's input vector for `face` and its `embedding_norm`. It is the concatenation of:

    - the log energy in each grid cell, for each luminance band and for one band of skin redness;
    - the left-right correlation in each grid cell, for `_SYMMETRY_BANDS`;
    - the embedding norm, and the log of the landmarks' mean distance from the mean face.
    """
    warp = _load_mean_face_warp()
    flow = warp.compute_flow(face.landmarks)
    log_luminance = np.log(cv2.cvtColor(face.pixels, cv2.COLOR_RGB2GRAY) + _INTENSITY_OFFSET)
    scales = [log_luminance, *(_blur_image(log_luminance, sigma) for sigma in _BLUR_SIGMAS)]
    bands = cv2.merge([finer - coarser for finer, coarser in pairwise(scales)])
    # The bands are squared before the warp, whose interpolation blur differs from face to face.
    luminance_energy = _average_cells(apply_flow(bands * bands, flow))

    redness = np.log(face.pixels[..., 0] + _INTENSITY_OFFSET) - log_luminance
    redness_band = _blur_image(redness, _BLUR_SIGMAS[1]) - _blur_image(redness, _BLUR_SIGMAS[3])
    redness_energy = _average_cells(apply_flow(redness_band * redness_band, flow))
    log_energy = np.log(np.dstack([luminance_energy, redness_energy]) + _ENERGY_EPSILON)

    warped_bands = apply_flow(bands, flow)
    mirror_product = _average_cells(warped_bands * warped_bands[:, ::-1])
    symmetry = mirror_product / (_average_cells(warped_bands * warped_bands) + _ENERGY_EPSILON)

    shape_distance = np.linalg.norm((face.landmarks - warp.target_landmarks)[CONTROL_POINTS], axis=1).mean()
    global_features = [embedding_norm, np.log(shape_distance)]
    return np.concatenate([log_energy.ravel(), symmetry[..., _SYMMETRY_BANDS].ravel(), global_features])


def is_monochrome(face: AlignedFace) -> bool:
    """Return whether `face` is grey, or tinted in a single hue."""
    inner_face = face.pixels[48:224, 56:200]
    colours = cv2.resize(inner_face, (24, 24), interpolation=cv2.INTER_AREA).reshape(-1, 3)
    singular_values = np.linalg.svd(colours - colours.mean(axis=0), compute_uv=False)
    return bool(singular_values[1] <= _MIN_COLOUR_RATIO * singular_values[0])


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _average_cells(feature_maps: np.ndarray) -> np.ndarray:
    """Return the mean of `feature_maps` in each grid cell and its mirror image, as (rows, columns / 2, bands)."""
    cell_means = cv2.resize(feature_maps, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA)
    return np.asarray((cell_means + cell_means[:, ::-1])[:, : _GRID_SIZE // 2] / 2)


@cache
def _load_mean_face_warp() -> Warp:
    return Warp(load_bundled_variation_model().mean_points)
