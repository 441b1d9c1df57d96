"""The aligned faces of a labelled dataset: the morphs to evaluate on, and the source faces that they were made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np

from demorphctl.dcgan.framing import FULL_CROP_FRAMING, Framing
from demorphctl.errors import InputError
from demorphctl.evaluation.face_embedder import FaceEmbedder, PortraitEmbeddings
from demorphctl.evaluation.metrics.bootstrap import resample_subjects
from demorphctl.faces.face import CROP_SIZE, AlignedFace
from demorphctl.inputs.file_listing import escape_filename
from demorphctl.inputs.identifiers import sanitize_id
from demorphctl.morphs.blend import MorphParameters, morph_faces
from demorphctl.morphs.capture import jitter_tone
from demorphctl.training.datasets import LabelledMorph, MorphDataset

MORPH_METHODS = {
    "delaunay-blend": MorphParameters(warp_method="delaunay"),
    "spline-splice": MorphParameters(splice=True),
}
"""The methods by which morphs are generated for a dataset that has only portraits."""
MAX_PORTRAIT_SUBJECTS = 1000
"""The most subjects sampled from a dataset that has only portraits, because their faces are held in memory."""
MIN_MORPH_SET_SUBJECTS = 3
"""Two contributors and one impostor."""
EXAMPLE_COUNT = 8


@dataclass(frozen=True)
class MorphSample:
    """One morph of a `MorphSet`, at position `index` in its samples."""

    index: int
    method: str
    subject_ids: tuple[str, str]
    morph: AlignedFace | None
    """None if no face was detected in the morph or in one of its sources. The sample then counts as a miss."""
    source_rows: tuple[int, int]
    """The indices of the two sources in `MorphSet.source_faces`."""
    path: Path
    """The morph's file, or a placeholder if the morph was generated from portraits."""


@dataclass(frozen=True)
class MorphSet:
    """Morphs with their source faces. Row i of `source_embeddings` belongs to `source_faces[i]`."""

    samples: list[MorphSample]
    source_faces: list[AlignedFace]
    source_embeddings: PortraitEmbeddings
    seed: int
    framing: Framing = FULL_CROP_FRAMING
    """The window of each face in which pixels are compared."""
    first_is_reference: bool = False
    """Set for another tool's differential outputs, whose reference cannot be chosen at random afterwards."""

    @cached_property
    def example_samples(self) -> dict[int, MorphSample]:
        """The samples on the contact sheet by index. They are drawn by the seed from those that have a face."""
        usable_samples = [sample for sample in self.samples if sample.morph]
        examples = (usable_samples[index] for index in sample_indices(len(usable_samples), EXAMPLE_COUNT, self.seed))
        return {sample.index: sample for sample in examples}

    @cached_property
    def source_images(self) -> list[np.ndarray]:
        """Each source face, cropped to the window of `framing`."""
        return [self.framing.crop_to_window(face.pixels, face) for face in self.source_faces]

    @cached_property
    def weights(self) -> np.ndarray:
        """Bootstrap weights, as [resample, sample]."""
        return resample_subjects([sample.subject_ids for sample in self.samples], self.seed)

    @cached_property
    def method_masks(self) -> dict[str, np.ndarray]:
        """A boolean sample mask for each morphing method, preceded by one for `all` if there are several methods."""
        methods = np.array([sample.method for sample in self.samples])
        masks = {str(method): methods == method for method in np.unique(methods)}
        if len(masks) == 1:
            return masks
        return {"all": np.ones(len(methods), bool)} | masks

    def choose_reference_contributor(self, sample: MorphSample) -> int:
        """Return 0 or 1: the contributor whose source is the reference. It is random, as in the paper, and seeded."""
        if self.first_is_reference:
            return 0
        return int(np.random.default_rng([self.seed, sample.index]).integers(2))

    def build_reference_image(self, sample: MorphSample) -> np.ndarray:
        """Return the reference for differential demorphing: a seeded augmentation of one of the sources."""
        source_face = self.source_faces[sample.source_rows[self.choose_reference_contributor(sample)]]
        return _augment_reference(source_face.pixels, np.random.default_rng([self.seed, sample.index, 1]))


def load_morph_set(dataset: MorphDataset, embedder: FaceEmbedder, limit: int, seed: int) -> MorphSet:
    """Load at most `limit` morphs of each method, sampled by `seed`. If `dataset` has no morphs, generate them."""
    if dataset.morphs:
        # The sources of all morphs, not only of the sampled ones, so that `limit` does not reduce the impostors.
        subject_by_path = {
            path: subject_id
            for morph in dataset.morphs
            for path, subject_id in zip(morph.source_paths, morph.subject_ids, strict=True)
        }
        morphs = _sample_morphs(dataset.morphs, limit, seed)
    else:
        portraits = sorted(dataset.portraits.items())
        sampled_portraits = [portraits[index] for index in sample_indices(len(portraits), MAX_PORTRAIT_SUBJECTS, seed)]
        subject_by_path = {paths[0]: subject_id for subject_id, paths in sampled_portraits}
        morphs = _sample_portrait_pairs(subject_by_path, limit, seed)
    subject_count = len(set(subject_by_path.values()))
    if subject_count < MIN_MORPH_SET_SUBJECTS:
        raise InputError(
            f"The set has fewer than three people ({subject_count}), so there is no impostor; give a larger set."
        )
    faces = embedder.map_items("Reading sources", embedder.read_face, list(subject_by_path))
    source_faces = {path: face for path, face in zip(subject_by_path, faces, strict=True) if face}
    source_rows = {path: row for row, path in enumerate(source_faces)}

    def load_sample(index: int) -> MorphSample:
        morph = morphs[index]
        first_path, second_path = morph.source_paths
        method = escape_filename(morph.method)
        subject_ids = (sanitize_id(morph.subject_ids[0]), sanitize_id(morph.subject_ids[1]))
        if first_path not in source_faces or second_path not in source_faces:
            return MorphSample(index, method, subject_ids, morph=None, source_rows=(0, 0), path=morph.path)
        if dataset.morphs:
            face = embedder.read_face(morph.path)
        else:
            generated = morph_faces(source_faces[first_path], source_faces[second_path], MORPH_METHODS[morph.method])
            # Detected again like a submitted photo, because the blended landmarks would leak the sources' geometry.
            face = embedder.detect_face(generated.pixels)
        rows = (source_rows[first_path], source_rows[second_path])
        return MorphSample(index, method, subject_ids, face, rows, morph.path)

    embeddings = embedder.map_items("Embedding sources", embedder.embed_face, list(source_faces.values()))
    source_ids = [sanitize_id(subject_by_path[path]) for path in source_faces]
    source_embeddings = embedder.stack_embeddings(source_ids, embeddings)
    samples = embedder.map_items("Reading morphs", load_sample, range(len(morphs)))
    if not any(sample.morph for sample in samples):
        raise InputError(f"No face was found in any of {len(samples)} morphs; check that the set holds face photos.")
    return MorphSet(samples, list(source_faces.values()), source_embeddings, seed)


def sample_indices(total_count: int, limit: int, seed: int) -> list[int]:
    """Draw at most `limit` distinct indices below `total_count`, and return them in ascending order."""
    return sorted(np.random.default_rng(seed).choice(total_count, min(total_count, limit), replace=False).tolist())


def _sample_morphs(morphs: Sequence[LabelledMorph], limit: int, seed: int) -> list[LabelledMorph]:
    """Draw at most `limit` of the `morphs` of each method."""
    sampled_morphs = []
    for method in sorted({morph.method for morph in morphs}):
        method_morphs = [morph for morph in morphs if morph.method == method]
        sampled_morphs += [method_morphs[index] for index in sample_indices(len(method_morphs), limit, seed)]
    return sampled_morphs


def _sample_portrait_pairs(subject_by_path: dict[Path, str], limit: int, seed: int) -> list[LabelledMorph]:
    """Draw at most `limit` pairs of portraits, each in random order, and list each under all of `MORPH_METHODS`.

    The morphs are not generated yet, so their `path` is a placeholder.
    """
    all_pairs = list(combinations(subject_by_path, 2))
    rng = np.random.default_rng(seed)
    pairs = []
    for index in sample_indices(len(all_pairs), limit, seed):
        first, second = all_pairs[index]
        is_swapped = rng.choice([False, True])
        pairs.append((second, first) if is_swapped else (first, second))
    return [
        LabelledMorph(Path(), method, (subject_by_path[first], subject_by_path[second]), (first, second))
        for method in MORPH_METHODS
        for first, second in pairs
    ]


def _augment_reference(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply one or more of blur, colour jitter and an affine warp. The paper names these, and gives no strengths."""
    augmentations = rng.permutation(["blur", "jitter", "affine"])[: rng.integers(1, 4)]
    if "blur" in augmentations:
        pixels = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.5, 2))
    if "jitter" in augmentations:
        pixels = jitter_tone(pixels, rng)
    if "affine" in augmentations:
        rotation = cv2.getRotationMatrix2D((CROP_SIZE / 2, CROP_SIZE / 2), rng.uniform(-10, 10), rng.uniform(0.9, 1.1))
        shear = rng.uniform(-0.05, 0.05)
        shift_x, shift_y = rng.uniform(-0.04, 0.04, 2) * CROP_SIZE
        matrix = np.array([[0, shear, shift_x - shear * CROP_SIZE / 2], [0, 0, shift_y]]) + rotation
        pixels = cv2.warpAffine(pixels, matrix, (CROP_SIZE, CROP_SIZE), borderMode=cv2.BORDER_REPLICATE)
    return pixels
