"""Fit the model of how a face changes with a smile, on the London set's `train` subjects.

python export/recipes/captures.py DATA
"""

import sys
from pathlib import Path

from portrait_datasets import LONDON_CREDIT, load_london_faces, read_london_subjects

from demorphctl.faces.detector import FaceDetector
from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY, PartManifest, write_manifest
from demorphctl.models.runtime import Runtime
from demorphctl.morphs.variation import CaptureVariationModel

data_directory = Path(sys.argv[1])
model_directory = BUNDLED_MODELS_DIRECTORY / "variation"
detector = FaceDetector(Runtime())
subjects = read_london_subjects(data_directory, "train")
face_pairs = [load_london_faces(data_directory, subject["id"], detector) for subject in subjects]
CaptureVariationModel.fit(face_pairs).save(model_directory / "variation.npz")
manifest = PartManifest(
    name="variation",
    licence="CC-BY-4.0",
    source="export/recipes/captures.py",
    training_data=f"Neutral and smiling photos of {len(face_pairs)} people of the {LONDON_CREDIT}",
)
write_manifest(model_directory, manifest)
