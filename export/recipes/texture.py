"""Fit the bundled model of skin texture on the `train` subjects: python export/recipes/texture.py DATA"""

import sys
from pathlib import Path

import numpy as np
from portrait_datasets import TRAINING_DATA_CREDIT, add_occlusions, load_training_faces

from demorphctl.faces.detector import FaceDetector
from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY, PartManifest, write_manifest
from demorphctl.models.runtime import Runtime
from demorphctl.search.texture import TextureModel

model_directory = BUNDLED_MODELS_DIRECTORY / "texture"
detector = FaceDetector(Runtime())
faces_by_subject = list(load_training_faces(Path(sys.argv[1]), detector).values())
faces = [face for subject_faces in faces_by_subject for face in subject_faces]
mirrored_faces = [detector.fit_landmarks(np.ascontiguousarray(face.pixels[:, ::-1])) for face in faces]
model = TextureModel.fit(faces_by_subject, mirrored_faces, add_occlusions(faces, detector))
model.save(model_directory / "texture.npz")
manifest = PartManifest(
    name="texture",
    licence="CC-BY-4.0",
    source="export/recipes/texture.py",
    training_data=f"Portraits of {TRAINING_DATA_CREDIT}",
)
write_manifest(model_directory, manifest)
