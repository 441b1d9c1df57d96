"""The baseline: a plain face search on all cores, as an office would run it without demorphctl.

It uses facenet-pytorch's MTCNN, the same embedding model through insightface, and numpy. It stores nothing.
"""

from pathlib import Path

import numpy as np
from facenet_pytorch import MTCNN
from insightface.model_zoo.arcface_onnx import ArcFaceONNX
from insightface.utils.face_align import norm_crop
from PIL import Image

from demorph_export.checkpoints import allow_pickled_weights
from demorphctl.models.devices import CPU
from demorphctl.models.manifest import load_model
from demorphctl.models.runtime import ort


class BaselineSearch:
    def __init__(self, matcher_directory: Path) -> None:
        model = load_model(matcher_directory)
        weights = str(model.get_file_path(next(iter(model.manifest.network_hashes))))
        options = ort.SessionOptions()
        # Spinning threads would compete with PyTorch for the cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with allow_pickled_weights():
            self.detector = MTCNN()
        self.embedding_model = ArcFaceONNX(weights, ort.InferenceSession(weights, options, providers=[CPU]))

    def embed(self, path: Path) -> np.ndarray | None:
        image = Image.open(path).convert("RGB")
        _, _, landmarks = self.detector.detect(image, landmarks=True)
        if landmarks is None:
            return None
        embedding = self.embedding_model.get_feat(
            norm_crop(np.asarray(image)[..., ::-1], landmarks[0].astype(np.float32))
        )[0]
        return embedding / np.linalg.norm(embedding)

    def search(self, path: Path, gallery: np.ndarray) -> np.ndarray | None:
        """Return the indices of the two most similar rows of `gallery`, or None if the photo has no face."""
        probe = self.embed(path)
        if probe is None:
            return None
        return np.argpartition(-gallery @ probe, 2)[:2]
