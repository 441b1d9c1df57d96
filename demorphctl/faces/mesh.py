"""MediaPipe's face mesh, which fits 468 landmarks to an aligned crop."""

import cv2
import numpy as np

from demorphctl.faces.alignment import transform_points, warp_crop
from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY, ImageInput, load_model
from demorphctl.models.runtime import Runtime, preprocess_image

INPUT = ImageInput(size=192, layout="nhwc")
# The network expects a window 1.5 times the size of the face. These are in pixels of the aligned crop.
_WINDOW_CENTER = (128, 140)
_WINDOW_SIZE = 290
_SCALE = INPUT.size / _WINDOW_SIZE
_CROP_TO_INPUT = np.c_[np.eye(2) * _SCALE, INPUT.size / 2 - _SCALE * np.array(_WINDOW_CENTER)]
_INPUT_TO_CROP = cv2.invertAffineTransform(_CROP_TO_INPUT)


class FaceMesh:
    def __init__(self, runtime: Runtime) -> None:
        self._network = runtime.load_network(load_model(BUNDLED_MODELS_DIRECTORY / "mesh").get_file_path("mesh.onnx"))

    def fit(self, aligned_crop: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the landmarks of `aligned_crop`, and the log-odds that it contains a face."""
        window = warp_crop(aligned_crop, _CROP_TO_INPUT, INPUT.size)
        points, presence_logit = self._network(preprocess_image(window, INPUT))
        # The network's origin is a pixel's corner, and OpenCV's is its center.
        landmarks = transform_points(points.reshape(-1, 3)[:, :2] - 0.5, _INPUT_TO_CROP)
        return landmarks, float(presence_logit.item())
