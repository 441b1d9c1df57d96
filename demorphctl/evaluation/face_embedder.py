"""Face detection and embedding for an evaluation, with several embedding models at once and on several threads."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from demorphctl.errors import InputError, UnusablePhotoError
from demorphctl.faces.detector import FaceDetector
from demorphctl.faces.embedding import EmbeddingModel
from demorphctl.faces.face import AlignedFace
from demorphctl.inputs.decoding import read_image
from demorphctl.progress import Progress, ignore_progress
from demorphctl.threads import map_in_parallel

MAX_FILES_IN_WARNING = 5

Embeddings = Mapping[str, np.ndarray]
"""One face's unit-length embedding by matcher label. Empty if no face was detected."""


@dataclass(frozen=True)
class PortraitEmbeddings:
    """Embeddings of labelled portraits. Row i of each matcher's matrix in `embeddings` shows `subject_ids[i]`."""

    subject_ids: np.ndarray
    embeddings: dict[str, np.ndarray]

    def compute_scores(self, matcher: str, probe: Embeddings) -> np.ndarray:
        """Return the cosine similarity of `probe` to each portrait, or all NaN if `probe` is empty."""
        if not probe:
            return np.full(len(self.subject_ids), np.nan)
        return np.asarray(self.embeddings[matcher] @ probe[matcher])

    def compute_non_mated_scores(self, matcher: str, max_portrait_count: int = 3000) -> np.ndarray:
        """Return one score for each pair of portraits of different subjects.

        If there are more than `max_portrait_count` portraits, an evenly spaced sample of them is used.
        """
        stride = math.ceil(len(self.subject_ids) / max_portrait_count)
        subject_ids = self.subject_ids[::stride]
        embeddings = self.embeddings[matcher][::stride]
        return np.asarray((embeddings @ embeddings.T)[np.triu(subject_ids[:, None] != subject_ids)])

    def compute_mated_scores(self, matcher: str) -> np.ndarray:
        """Return one score for each pair of portraits of the same subject."""
        scores = []
        for subject_id in set(self.subject_ids):
            embeddings = self.embeddings[matcher][self.subject_ids == subject_id]
            scores.append((embeddings @ embeddings.T)[np.triu_indices(len(embeddings), 1)])
        return np.concatenate(scores)


@dataclass(frozen=True)
class FaceEmbedder:
    """A face detector and the embedding models, by matcher label, that an evaluation scores with."""

    detector: FaceDetector
    embedding_models: Mapping[str, EmbeddingModel]
    thread_count: int = 1
    progress: Progress = ignore_progress
    unusable_files: dict[Path, str] = field(default_factory=dict)
    """The reason code of each file for which `read_face` returned None."""

    def map_items[Item, Result](
        self, stage: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Apply `function` to `items` in parallel, and report progress under the label `stage`."""
        return map_in_parallel(function, items, self.thread_count, self.progress, stage)

    def read_face(self, path: Path) -> AlignedFace | None:
        """Return the face in the image file at `path`. If it is unusable, record the reason and return None."""
        try:
            return self.detector.detect_single_face(read_image(path, allow_generated=True)).face
        except UnusablePhotoError as error:
            self.unusable_files[path] = error.reason
            return None

    def detect_face(self, pixels: np.ndarray) -> AlignedFace | None:
        """Return the face in the image `pixels`, or None if there is no single usable face."""
        try:
            return self.detector.detect_single_face(pixels).face
        except UnusablePhotoError:
            return None

    def fit_reconstructed_face(self, aligned_crop: np.ndarray) -> AlignedFace | None:
        """Fit landmarks to a demorpher's output without realigning it, as casework does.

        Return None if the detector finds no face in `aligned_crop`.
        """
        if self.detect_face(aligned_crop) is None:
            return None
        return self.detector.fit_landmarks(aligned_crop)

    def embed_face(self, face: AlignedFace | None) -> Embeddings:
        """Embed `face` with each model. The result is empty if `face` is None."""
        if face is None:
            return {}
        return {matcher: model.embed(face) for matcher, model in self.embedding_models.items()}

    def embed_file(self, path: Path) -> Embeddings:
        """Embed the face in the image file at `path`. The result is empty if the file is unusable."""
        return self.embed_face(self.read_face(path))

    def embed_portraits(self, stage: str, paths_by_subject: Mapping[str, Sequence[Path]]) -> PortraitEmbeddings:
        """Embed each subject's image files, and report progress under the label `stage`."""
        subject_ids = [subject_id for subject_id, paths in paths_by_subject.items() for _ in paths]
        all_paths = [path for paths in paths_by_subject.values() for path in paths]
        return self.stack_embeddings(subject_ids, self.map_items(stage, self.embed_file, all_paths))

    def stack_embeddings(self, subject_ids: Sequence[str], embeddings: Sequence[Embeddings]) -> PortraitEmbeddings:
        """Stack the `embeddings` of portraits of `subject_ids`, and drop the portraits that have no face."""
        usable_rows = [row for row, portrait in enumerate(embeddings) if portrait]
        subject_count = len({subject_ids[row] for row in usable_rows})
        if subject_count < 2:
            raise InputError(f"Faces were found for fewer than two people ({subject_count}); give portraits of more.")
        matrices = {
            matcher: np.stack([embeddings[row][matcher] for row in usable_rows]) for matcher in self.embedding_models
        }
        return PortraitEmbeddings(np.array(subject_ids)[usable_rows], matrices)

    def get_warnings(self) -> list[str]:
        """Return one warning about `unusable_files`, or an empty list if there are none."""
        if not self.unusable_files:
            return []
        listed_files = sorted(self.unusable_files.items())[:MAX_FILES_IN_WARNING]
        examples = ", ".join(f"{path.name!r} ({reason})" for path, reason in listed_files)
        return [
            f"Files that gave no face: {len(self.unusable_files)}, such as {examples}. "
            "Each comparison that needs such a file counts as a miss."
        ]
