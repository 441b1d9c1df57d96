"""Index groups of the 468-point face mesh. Left and right are the viewer's."""

from functools import cache

import numpy as np

# fmt: off
OVAL = [10, 338, 297, 332, 284, 251, 389, 356, 454, 323, 361, 288, 397, 365, 379, 378, 400, 377,
        152, 148, 176, 149, 150, 136, 172, 58, 132, 93, 234, 127, 162, 21, 54, 103, 67, 109]
LEFT_EYE = [33, 163, 145, 154, 133, 157, 159, 161]
RIGHT_EYE = [263, 390, 374, 381, 362, 384, 386, 388]
BROWS = [46, 52, 55, 107, 105, 70, 276, 282, 285, 336, 334, 300]
NOSE = [168, 197, 5, 1, 2, 98, 327, 49, 279, 114, 343]
LIPS = [61, 91, 84, 17, 314, 321, 291, 270, 267, 0, 37, 40, 88, 14, 318, 310, 13, 80]
CHEEKS = [50, 280, 214, 434]
# fmt: on
EYES = LEFT_EYE + RIGHT_EYE
LANDMARK_COUNT = 468

CONTROL_POINTS = [*OVAL[::2], *EYES, *BROWS, *NOSE, *LIPS, *CHEEKS]
"""The landmarks that define a warp. The other landmarks are redundant with these, and would only make it slower."""

ANCHORS = {
    "five_points": [LEFT_EYE, RIGHT_EYE, [4], [61], [291]],  # eye centres, nose tip, mouth corners
    "eye_corners_and_nose": [[263], [362], [33], [133], [2]],  # the order of dlib's five-point model
    "outer_eyes_and_nose": [[33], [263], [2]],
}
"""The landmark sets that a manifest's alignment can name. Each anchor is the mean of the listed mesh points."""

ARCFACE_TEMPLATE = [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]


def compute_anchors(landmarks: np.ndarray, anchor_set: str = "five_points") -> np.ndarray:
    """Return the positions of the anchors `ANCHORS[anchor_set]`, given the mesh `landmarks`."""
    return np.asarray(_build_averaging_matrix(anchor_set) @ landmarks)


@cache
def _build_averaging_matrix(anchor_set: str) -> np.ndarray:
    """Return a matrix of anchors x mesh points."""
    rows = [np.bincount(indices, minlength=LANDMARK_COUNT) / len(indices) for indices in ANCHORS[anchor_set]]
    return np.array(rows, np.float32)
