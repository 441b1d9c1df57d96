"""Shape-normalized texture features: eyebrows, wrinkles, moles and similar detail.

In this feature space a landmark morph is a weighted sum of its sources. Embedding networks are trained to ignore most
of this detail, so the two kinds of channel make different errors.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from demorphctl.faces.face import CROP_SIZE, AlignedFace
from demorphctl.faces.regions import build_region_mask, get_face_outline
from demorphctl.models.manifest import Model
from demorphctl.morphs.warp import Warp

_FILTER_SIZE = 128
"""Image size at which the band-pass filter is applied."""
_GRID_SIZE = 96
"""Image size at which features are sampled."""
_FINE_SIGMA = 0.4
_COARSE_SIGMA = 1.8
"""The pass band, in pixels. Finer detail does not survive compression, and coarser detail is mostly illumination."""
_OUTLIER_ENERGY_RATIO = 8
"""Detail with this multiple of the face's median energy gets half weight: it is a spectacle rim, a stamp or a tooth."""
_WHITENED_COMPONENT_COUNT = 200


@dataclass(frozen=True)
class TextureModel:
    """The texture feature extractor. The field names are the keys in texture.npz.

    The left and right halves of the face are averaged. Their difference is mostly illumination, and averaging makes
    the features invariant to mirroring.
    """

    mean_points: np.ndarray
    """Landmarks of the symmetric mean face, 468 x 2."""
    mean: np.ndarray
    """Per-pixel mean of the band-pass image, 128 x 128."""
    deviation: np.ndarray
    """Per-pixel standard deviation of the band-pass image, 128 x 128."""
    weight: np.ndarray
    """Per-pixel weight, 128 x 128. It is high where two sessions of a subject correlate, and zero outside the face."""
    common: np.ndarray
    """Scaled principal components x features. Subtracting them whitens what look-alikes share, such as thick brows."""

    @classmethod
    def fit(
        cls,
        faces_by_subject: Sequence[Sequence[AlignedFace]],
        mirrored_faces: Sequence[AlignedFace],
        occluded_faces: Sequence[AlignedFace],
    ) -> TextureModel:
        """Fit to `faces_by_subject`, which has one face for each capture session of each subject.

        `mirrored_faces` are the same faces mirrored, which makes the mean shape symmetric. `occluded_faces` add the
        patterns of glasses and other occlusions to the components that are whitened.
        """
        faces = [face for sessions in faces_by_subject for face in sessions]
        mean_points = np.mean([face.landmarks for face in (*faces, *mirrored_faces)], axis=0)
        mean_points[:, 0] += (CROP_SIZE - 1) / 2 - mean_points[:, 0].mean()
        warp = Warp(mean_points)
        band_images = np.array([_apply_band_pass(warp(face)) for face in faces])
        face_mask = build_region_mask(get_face_outline(mean_points, hairline=0.5), margin=-8)
        is_inside = _average_with_mirror(face_mask[::2, ::2]) > 0.5
        model = cls(
            mean_points=mean_points,
            mean=_average_with_mirror(band_images.mean(axis=0)),
            deviation=np.sqrt(_average_with_mirror(_blur_image(band_images.var(axis=0), 1))),
            weight=is_inside.astype(np.float32),
            common=np.empty(0),
        )

        correlation = model._compute_session_correlation(faces_by_subject)
        model = replace(model, weight=is_inside * np.sqrt(correlation / (1 - correlation**2)))

        occluded_band_images = [_apply_band_pass(warp(face)) for face in occluded_faces]
        features = np.array([model._sample_features(image) for image in (*band_images, *occluded_band_images)])
        return replace(model, common=_compute_whitening_components(features))

    @classmethod
    def load(cls, model: Model) -> TextureModel:
        with np.load(model.get_file_path("texture.npz")) as arrays:
            return cls(**{name: array.astype(np.float32) for name, array in arrays.items()})

    def save(self, path: Path) -> None:
        np.savez_compressed(path, **asdict(replace(self, common=self.common.astype(np.float16))))

    @property
    def feature_dim(self) -> int:
        return len(self._feature_indices)

    def extract_features(self, face: AlignedFace) -> np.ndarray:
        """Return the texture features of `face` as a unit vector."""
        features = self._sample_features(_apply_band_pass(self._warp(face)))
        return _normalize_vector(features - (self.common @ features) @ self.common)

    def _sample_features(self, band_image: np.ndarray) -> np.ndarray:
        """Return the unit feature vector of `band_image`, before whitening."""
        weighted = self._normalize_contrast(band_image) * self.weight
        grid = cv2.resize(weighted, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA)
        return _normalize_vector(_average_with_mirror(grid).take(self._feature_indices))

    def _normalize_contrast(self, band_image: np.ndarray) -> np.ndarray:
        """Standardize `band_image`, equalize its local contrast, and attenuate detail far stronger than skin."""
        standardized = (band_image - self.mean) / self.deviation
        energy = _blur_image(standardized * standardized, 2)
        median_energy = np.median(energy[self.weight > 0]) + 1e-3
        attenuation = 1 + (energy / (_OUTLIER_ENERGY_RATIO * median_energy)) ** 2
        return np.asarray(standardized / np.sqrt(energy + 0.2) / attenuation)

    def _compute_session_correlation(self, faces_by_subject: Sequence[Sequence[AlignedFace]]) -> np.ndarray:
        """Return the per-pixel correlation between the first two sessions of the subjects that have two."""
        image_pairs = [
            [self._normalize_contrast(_apply_band_pass(self._warp(face))) for face in sessions[:2]]
            for sessions in faces_by_subject
            if len(sessions) >= 2
        ]
        first, second = np.array(image_pairs).swapaxes(0, 1)
        covariance = _blur_image((first * second).mean(axis=0), 3)
        variance = _blur_image(((first**2 + second**2) / 2).mean(axis=0), 3)
        return np.asarray(_average_with_mirror(covariance / variance).clip(0.02, 0.9))

    @cached_property
    def _warp(self) -> Warp:
        return Warp(self.mean_points)

    @cached_property
    def _feature_indices(self) -> np.ndarray:
        """Flat indices of the grid cells in the left half of the face."""
        is_inside = cv2.resize(self.weight, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA) > 0
        return np.flatnonzero(is_inside & (np.arange(_GRID_SIZE) < _GRID_SIZE // 2))


def _compute_whitening_components(features: np.ndarray) -> np.ndarray:
    """Return the top principal components of `features`, scaled so that subtracting them equalizes their variances."""
    eigenvalues, eigenvectors = np.linalg.eigh(features.T @ features)  # in ascending order
    variances = eigenvalues[-_WHITENED_COMPONENT_COUNT:]
    components = eigenvectors[:, -_WHITENED_COMPONENT_COUNT:]
    return np.asarray((components * np.sqrt(1 - np.sqrt(variances[0] / variances))).T)


def _apply_band_pass(pixels: np.ndarray) -> np.ndarray:
    """Return the difference of Gaussians of the log luminance of `pixels`."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    grey = cv2.resize(grey, (_FILTER_SIZE, _FILTER_SIZE), interpolation=cv2.INTER_AREA)
    log_luminance = np.log(grey + np.float32(20))
    return np.asarray(_blur_image(log_luminance, _FINE_SIGMA) - _blur_image(log_luminance, _COARSE_SIGMA))


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    return np.asarray(vector / (np.linalg.norm(vector) + 1e-9))


def _average_with_mirror(image: np.ndarray) -> np.ndarray:
    return np.asarray((image + image[:, ::-1]) / 2)


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)
