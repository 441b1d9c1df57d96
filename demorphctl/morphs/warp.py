"""Warp faces onto target landmarks."""

from typing import Literal

import cv2
import numpy as np

from demorphctl.faces.face import CROP_SIZE, AlignedFace
from demorphctl.faces.landmarks import CONTROL_POINTS

WarpMethod = Literal["spline", "delaunay"]

_CENTER = CROP_SIZE // 2
_BORDER_COORDINATES = (-24, _CENTER, CROP_SIZE + 24)
_BORDER_POINTS = np.array(
    [(x, y) for x in _BORDER_COORDINATES for y in _BORDER_COORDINATES if (x, y) != (_CENTER, _CENTER)], np.float32
)
"""Fixed points of every warp. They lie outside the crop, since a chin may touch its edge."""
_SPLINE_REGULARIZATION = 2e-4
"""Keeps the spline stable where landmarks almost coincide, as on the lips of a closed mouth."""


def _build_grid(size: int) -> np.ndarray:
    """Return the centers of `size` x `size` cells that cover an aligned crop."""
    centers = (np.arange(size, dtype=np.float32) + 0.5) * CROP_SIZE / size - 0.5
    return np.stack(np.meshgrid(centers, centers), axis=-1)


_PIXEL_GRID = _build_grid(CROP_SIZE)
_SPLINE_GRID = _build_grid(40)
_TRIANGLE_GRID = _build_grid(64)


class Warp:
    """Warps any face onto `target_landmarks`. The flow is linear in the source landmarks, so weights are reused."""

    def __init__(self, target_landmarks: np.ndarray, method: WarpMethod = "spline") -> None:
        self.target_landmarks = target_landmarks
        knots = np.vstack([target_landmarks[CONTROL_POINTS], _BORDER_POINTS]).astype(np.float32)
        self.weights = _compute_spline_weights(knots) if method == "spline" else _compute_triangle_weights(knots)
        """Rows x columns x control points: the interpolation weights of each cell of a coarse grid."""

    def compute_flow(self, source_landmarks: np.ndarray) -> np.ndarray:
        """Return, for each target pixel, the offset to the corresponding pixel of a face with `source_landmarks`."""
        displacements = source_landmarks[CONTROL_POINTS] - self.target_landmarks[CONTROL_POINTS]
        coarse_flow = self.weights @ displacements.astype(np.float32)
        return np.asarray(cv2.resize(coarse_flow, (CROP_SIZE, CROP_SIZE)))

    def __call__(self, face: AlignedFace) -> np.ndarray:
        """Return the pixels of `face`, warped onto `target_landmarks`."""
        return apply_flow(face.pixels, self.compute_flow(face.landmarks))


def apply_flow(pixels: np.ndarray, flow: np.ndarray) -> np.ndarray:
    return cv2.remap(pixels, _PIXEL_GRID + flow, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _compute_spline_weights(knots: np.ndarray) -> np.ndarray:
    """Return the weights of a regularized thin-plate spline through `knots`."""
    knots = knots / CROP_SIZE
    knot_count = len(knots)
    system = np.zeros((knot_count + 3, knot_count + 3))
    system[:knot_count] = _evaluate_spline_basis(knots, knots)
    system[knot_count:, :knot_count] = system[:knot_count, knot_count:].T
    system[:knot_count, :knot_count] += _SPLINE_REGULARIZATION * np.eye(knot_count)
    coefficients = np.linalg.inv(system)[:, : len(CONTROL_POINTS)].astype(np.float32)
    weights = _evaluate_spline_basis(_SPLINE_GRID.reshape(-1, 2) / CROP_SIZE, knots) @ coefficients
    return np.asarray(weights.reshape(*_SPLINE_GRID.shape[:2], -1))


def _evaluate_spline_basis(points: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return, for each of `points`, the radial basis function of each of `knots` and the three affine terms."""
    squared_distances = (points[:, :1] - knots[:, 0]) ** 2 + (points[:, 1:] - knots[:, 1]) ** 2
    radial_terms = squared_distances * np.log(squared_distances + np.float32(1e-12))
    return np.hstack([radial_terms, np.ones((len(points), 1), np.float32), points])


def _compute_triangle_weights(knots: np.ndarray) -> np.ndarray:
    """Return the barycentric weights in the Delaunay triangulation of `knots`."""
    from scipy.spatial import Delaunay  # It is slow to import, and a search never needs it.

    points = _TRIANGLE_GRID.reshape(-1, 2)
    triangulation = Delaunay(knots)
    triangle_indices = triangulation.find_simplex(points)
    transforms = triangulation.transform[triangle_indices]
    first_two_coordinates = np.einsum("nij,nj->ni", transforms[:, :2], points - transforms[:, 2])
    barycentric_coordinates = np.c_[first_two_coordinates, 1 - first_two_coordinates.sum(axis=1)]
    weights = np.zeros((len(points), len(knots)), np.float32)
    np.put_along_axis(weights, triangulation.simplices[triangle_indices], barycentric_coordinates, axis=1)
    return weights[:, : len(CONTROL_POINTS)].reshape(*_TRIANGLE_GRID.shape[:2], -1)
