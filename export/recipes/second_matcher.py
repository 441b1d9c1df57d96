"""Bundle dlib's face network as the search's second matcher: python export/recipes/second_matcher.py DATA

Its weights are stored as float16 and widened on loading, which halves the file. A last layer is added that centres
and half whitens the embedding on the `train` people: as published, sex and age outweigh everything else in it.
The same layer turns down the directions in which glasses, scarves, stamps and holograms move it.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from portrait_datasets import TRAINING_DATA_CREDIT, add_occlusions, load_training_faces

from demorphctl.catalog.install import install_matcher
from demorphctl.faces.detector import FaceDetector
from demorphctl.faces.embedding import load_embedding_model
from demorphctl.faces.regions import mask_outer_face
from demorphctl.models.dlib_network import convert_dlib_to_onnx
from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY, write_manifest
from demorphctl.models.runtime import Runtime
from demorphctl.search.templates import embed_multi_crop

VARIANCE_FLOOR = 3
"""Added to each variance, in mean variances. Chosen on `dev` trials: full whitening amplifies noise."""
OCCLUSION_WEIGHT = 6
"""Of what wear changes, beside 1 for how people differ. Both are scaled to a mean variance of 1."""

with tempfile.TemporaryDirectory() as temporary_directory:
    dlib = load_embedding_model(install_matcher("dlib", None, Path(temporary_directory, "dlib")), Runtime())
detector = FaceDetector(Runtime())
faces = [face for subject_faces in load_training_faces(Path(sys.argv[1]), detector).values() for face in subject_faces]
occluded_faces = add_occlusions(faces, detector)
embeddings, occluded_embeddings = (
    np.array([embed_multi_crop(dlib, face, mask_outer_face(face)) for face in face_list])
    for face_list in (faces, occluded_faces)
)
subject_covariance, occlusion_covariance = (
    rows.T @ rows / np.mean(rows**2) / len(rows)
    for rows in (embeddings - embeddings.mean(axis=0), occluded_embeddings - embeddings)
)
variances, axes = np.linalg.eigh(subject_covariance + OCCLUSION_WEIGHT * occlusion_covariance)
whitening = axes / np.sqrt(variances + VARIANCE_FLOOR)

network = onnx.load_from_string(
    convert_dlib_to_onnx(dlib.model.get_file_path(next(iter(dlib.manifest.files))).read_bytes())
)
graph, widening = network.graph, []
for tensor in graph.initializer:
    if len(tensor.dims) == 4:
        widening.append(helper.make_node("Cast", [f"{tensor.name}h"], [tensor.name], to=onnx.TensorProto.FLOAT))
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f2"), f"{tensor.name}h"))
added = {"whitening": whitening, "shift": -embeddings.mean(axis=0) @ whitening}
graph.initializer.extend(numpy_helper.from_array(values.astype("f4"), name) for name, values in added.items())
nodes = [
    *widening,
    *graph.node,
    helper.make_node("LpNormalization", [graph.output[0].name], ["unit"]),
    helper.make_node("Gemm", ["unit", *added], ["embedding"]),
]
graph.ClearField("node")
graph.node.extend(nodes)
graph.output[0].name = "embedding"

model_directory = BUNDLED_MODELS_DIRECTORY / "second-matcher"
model_directory.mkdir(exist_ok=True)
onnx.save(network, model_directory / "network.onnx")
manifest_fields = {
    "name": model_directory.name,
    "licence": "public domain; its last layer is CC-BY-4.0",
    "source": "export/recipes/second_matcher.py, from dlib's ResNet",
    "training_data": f"{dlib.manifest.training_data}; its last layer is fitted to {TRAINING_DATA_CREDIT}",
}
write_manifest(
    model_directory, dlib.manifest.model_copy(update=manifest_fields | {"files": {}, "package": None, "engine": "onnx"})
)
