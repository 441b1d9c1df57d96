"""Training samples. Each is determined by the seed and its index, so a resumed run reproduces an uninterrupted one."""

import logging
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch

from demorphctl.dcgan.demorpher import build_network_inputs
from demorphctl.dcgan.framing import Framing
from demorphctl.errors import InputError, UnusablePhotoError
from demorphctl.faces.detector import DetectedFace, get_cpu_detector
from demorphctl.faces.embedding import EmbeddingModel
from demorphctl.faces.face import AlignedFace
from demorphctl.inputs.decoding import read_image
from demorphctl.models.runtime import Runtime
from demorphctl.morphs.blend import MorphParameters, morph_faces
from demorphctl.morphs.capture import jitter_tone, simulate_recapture, simulate_submission
from demorphctl.training.config import TrainingConfig
from demorphctl.training.datasets import MorphDataset
from demorphctl.training.population import Population

BONA_FIDE_FRACTION = 0.06
"""Of the generated samples. Many flagged photos are bona fide, and the network must not invent a second face there."""

log = logging.getLogger(__name__)


class SampleFaces(NamedTuple):
    morph: AlignedFace
    applicant: AlignedFace
    hidden: AlignedFace
    reference: AlignedFace
    """A trusted capture of the applicant."""


class SampleDataset(torch.utils.data.Dataset[tuple[list[np.ndarray], np.ndarray]]):
    """An unbounded sequence of pairs: the generator's inputs, and its target faces.

    If `dataset` has morphs, they are shuffled in each epoch. Otherwise morphs are generated from its portraits and
    from `composite_count` composite subjects.
    """

    def __init__(self, dataset: MorphDataset, config: TrainingConfig, composite_count: int = 0) -> None:
        self._config = config
        self._face_cache: dict[Path, AlignedFace | None] = {}
        self._labelled_morphs: list[list[AlignedFace]] = []
        for morph in dataset.morphs:
            paths = [morph.path, *morph.source_paths]
            faces = self._read_usable_faces(paths)
            if len(faces) == len(paths):
                self._labelled_morphs.append(faces)
        subjects = [faces for faces in map(self._read_usable_faces, dataset.portraits.values()) if faces]
        if len(subjects) < 2 or (dataset.morphs and not self._labelled_morphs):
            raise InputError(
                "Each side of the split needs a morph, or two people with a usable face, but one has "
                f"{len(self._labelled_morphs)} morphs and {len(subjects)} people: add data."
            )
        self._population = None if self._labelled_morphs else Population(subjects, composite_count, config)
        self._portraits = [face for faces in subjects for face in faces]
        self.samples_per_epoch = len(self._labelled_morphs) or config.morphs_per_epoch

    @cached_property
    def _framing(self) -> Framing:
        return self._config.build_framing(get_cpu_detector().mtcnn)

    @cached_property
    def _face_encoder(self) -> EmbeddingModel | None:
        return self._config.load_face_encoder(Runtime())

    def __getstate__(self) -> dict[str, object]:
        """Omit the ONNX sessions, which cannot be pickled. Each loader process creates its own."""
        return {name: value for name, value in vars(self).items() if name not in ("_framing", "_face_encoder")}

    def __getitem__(self, index: int) -> tuple[list[np.ndarray], np.ndarray]:
        rng = np.random.default_rng([self._config.seed, index])
        faces = (
            self._generate_faces(self._population, rng) if self._population else self._get_labelled_faces(index, rng)
        )
        if self._config.is_differential:
            reference = faces.reference
            if self._config.recapture:
                reference = get_cpu_detector().fit_landmarks(simulate_recapture(reference.pixels, rng))
            embeddings = self._embed_faces([faces.morph, reference])
            target_faces = [faces.hidden]
        else:
            reference = None
            embeddings = self._embed_faces([faces.morph])
            target_faces = [faces.applicant, faces.hidden]
        images, *face_features = build_network_inputs(
            self._framing, self._face_encoder, faces.morph, reference, embeddings
        )
        targets = np.concatenate([self._framing.to_network_image(face) for face in target_faces])
        return [self._resize_channels(images), *face_features], self._resize_channels(targets)

    def embed_portraits(self) -> tuple[list[AlignedFace], np.ndarray]:
        """Return all faces of the real subjects, and the face encoder's embedding of each."""
        return self._portraits, np.array(self._embed_faces(self._portraits))

    def _embed_faces(self, faces: list[AlignedFace]) -> list[np.ndarray]:
        """Return the face encoder's embeddings of `faces`, or an empty list if there is no face encoder."""
        if self._face_encoder is None:
            return []
        # One crop is half the cost of the two that casework embeds, and the extra noise does not harm training.
        return [self._face_encoder.embed_unnormalized(face) for face in faces]

    def _resize_channels(self, channels: np.ndarray) -> np.ndarray:
        size = (self._config.image_size, self._config.image_size)
        return np.array([cv2.resize(channel, size, interpolation=cv2.INTER_AREA) for channel in channels])

    def _get_labelled_faces(self, index: int, rng: np.random.Generator) -> SampleFaces:
        """Return a labelled morph. One source, drawn at random, is both the applicant and the reference."""
        epoch, position = divmod(index, len(self._labelled_morphs))
        order = np.random.default_rng([self._config.seed, epoch]).permutation(len(self._labelled_morphs))
        morph, *sources = self._labelled_morphs[order[position]]
        applicant_index = int(rng.integers(2))
        applicant = sources[applicant_index]
        return SampleFaces(morph, applicant, sources[1 - applicant_index], reference=applicant)

    def _generate_faces(self, population: Population, rng: np.random.Generator) -> SampleFaces:
        """Morph two random subjects. With the setting `recapture`, also simulate the camera and the submission."""
        config = self._config
        applicant_index, hidden_index = population.sample_pair(rng)
        applicant, reference = population.sample_capture_pair(
            applicant_index, rng, allow_simulated=config.recapture and config.is_differential
        )
        hidden = population.sample_capture(hidden_index, rng)
        if config.aged_references and rng.random() < config.aged_references:
            reference = population.simulate_old_portrait(applicant_index, applicant, rng)
        if not config.recapture:
            morph = morph_faces(applicant, hidden, MorphParameters.sample(rng))
            return SampleFaces(morph, applicant, hidden, reference=applicant)

        # Both sources get the same tone change, so that the targets' colours are predictable from the morph's.
        tone_seed = rng.integers(2**32)
        applicant = applicant.with_pixels(jitter_tone(applicant.pixels, np.random.default_rng(tone_seed)))
        hidden = hidden.with_pixels(jitter_tone(hidden.pixels, np.random.default_rng(tone_seed)))
        if rng.random() < BONA_FIDE_FRACTION:
            hidden = applicant
        morph = morph_faces(applicant, hidden, MorphParameters.sample(rng))
        pixels = simulate_submission(morph.pixels, rng)
        morph = get_cpu_detector().fit_landmarks(pixels) if config.is_differential else morph.with_pixels(pixels)
        return SampleFaces(morph, applicant, hidden, reference)

    def _read_usable_faces(self, paths: list[Path]) -> list[AlignedFace]:
        """Return the face in each of `paths` that has a usable one. Each file is read only once."""
        for path in paths:
            if path not in self._face_cache:
                detected = detect_training_face(path)
                self._face_cache[path] = detected.face if detected else None
        faces = [self._face_cache[path] for path in paths]
        return [face for face in faces if face]


def detect_training_face(path: Path) -> DetectedFace | None:
    """Return the face in the photo at `path`, or log a warning and return None if it has no usable one."""
    try:
        return get_cpu_detector().detect_single_face(read_image(path))
    except UnusablePhotoError as error:
        log.warning("%s is skipped. %s", path, error)
        return None
