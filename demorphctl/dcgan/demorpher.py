"""An exported `compact` or `paper` dc-GAN: a frozen encoder, and a generator for one mode."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from demorphctl.dcgan.framing import Framing
from demorphctl.faces.embedding import EmbeddingModel, load_embedding_model
from demorphctl.faces.face import AlignedFace
from demorphctl.faces.landmarks import CONTROL_POINTS
from demorphctl.faces.mtcnn import Mtcnn
from demorphctl.models.devices import CPU
from demorphctl.models.manifest import DemorpherManifest, Model
from demorphctl.models.openvino import OPENVINO_PRECISION_HINTS, OpenVinoNetwork
from demorphctl.models.runtime import Network, Runtime

ENCODER_FILENAME = "encoder.onnx"
GENERATOR_FILENAME = "generator.onnx"


class Demorpher:
    """The encoder is either an image encoder that runs on the generator's input, or a face embedding model."""

    def __init__(self, model: Model, runtime: Runtime) -> None:
        manifest = model.get_manifest(DemorpherManifest)
        self.model = model
        (self.mode,) = manifest.modes
        self.modes = manifest.modes
        detector = Mtcnn(runtime) if manifest.framing == "detector_box" else None
        self.framing = Framing(detector, manifest.warped_reference)
        self._runtime = runtime
        self._face_encoder_manifest = manifest.face_encoder

        self._image_encoder: Network | None = None
        if ENCODER_FILENAME in manifest.files and not manifest.face_encoder:
            self._image_encoder = runtime.load_network(model.get_file_path(ENCODER_FILENAME))

        generator_path = model.get_file_path(GENERATOR_FILENAME)
        self._generator: Network | OpenVinoNetwork
        if manifest.precision in OPENVINO_PRECISION_HINTS and runtime.provider == CPU:
            self._generator = OpenVinoNetwork(generator_path, runtime.thread_count, manifest.precision)
        else:
            self._generator = runtime.load_network(generator_path, precision=manifest.precision)

    @cached_property
    def face_encoder(self) -> EmbeddingModel | None:
        """Loaded lazily, since casework takes its output from the templates."""
        if self._face_encoder_manifest is None:
            return None
        return load_embedding_model(self.model.get_face_encoder(), self._runtime)

    def is_encoded_by(self, embedding_model: EmbeddingModel) -> bool:
        """Return whether the face encoder is the same network as `embedding_model`."""
        if self._face_encoder_manifest is None:
            return False
        return self._face_encoder_manifest.has_same_network(embedding_model.manifest)

    def reconstruct(
        self, morph: AlignedFace, reference: AlignedFace | None = None, embeddings: Sequence[np.ndarray] = ()
    ) -> list[np.ndarray]:
        """Return aligned crops of both contributors to `morph` in any order or, given `reference`, of the other one.

        If `embeddings` has the face encoder's output for `morph` and `reference`, the encoder is not run.
        """
        if self.mode == "differential" and reference is None:
            raise ValueError(f"A model with mode={self.mode!r} needs a reference, but reference is None.")
        if self.mode != "differential" and reference is not None:
            raise ValueError(f"A model with mode={self.mode!r} takes no reference, but reference is not None.")
        face_encoder = None if embeddings else self.face_encoder
        inputs = build_network_inputs(self.framing, face_encoder, morph, reference, embeddings)
        outputs = self.generate(*(array[None] for array in inputs))
        return self.framing.to_aligned_crops(outputs, morph)

    def generate(self, *inputs: np.ndarray) -> np.ndarray:
        """Run the networks on the batched `inputs`, with no preprocessing or postprocessing."""
        if self._image_encoder:
            return self._generator.run_after(self._image_encoder, *inputs)
        return self._generator(*inputs)[0]


def build_network_inputs(
    framing: Framing,
    face_encoder: EmbeddingModel | None,
    morph: AlignedFace,
    reference: AlignedFace | None,
    embeddings: Sequence[np.ndarray] = (),
) -> list[np.ndarray]:
    """Return the image tensor and, given `face_encoder` or its `embeddings`, the conditioning vector.

    The conditioning vector is the embeddings of `morph` and `reference`, followed by the control points of `morph`.
    """
    images = framing.build_image_inputs(morph, reference)
    if face_encoder:
        embeddings = [face_encoder.embed_with_flip(face) for face in (morph, reference) if face]
    if not embeddings:
        return [images]
    return [images, np.concatenate([*embeddings, morph.landmarks[CONTROL_POINTS].ravel()], dtype=np.float32)]
