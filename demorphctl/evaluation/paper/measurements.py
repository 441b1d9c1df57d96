"""Identity and image quality scores of one demorpher or baseline on a morph set, from which the tables are built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import cv2
import numpy as np

from demorphctl.dcgan.framing import Framing
from demorphctl.evaluation.face_embedder import FaceEmbedder
from demorphctl.evaluation.metrics import output_pairing
from demorphctl.evaluation.paper.morph_set import MorphSample, MorphSet
from demorphctl.faces.face import CROP_SIZE, FILL_GREY, AlignedFace
from demorphctl.models.manifest import Mode

if TYPE_CHECKING:
    from demorphctl.evaluation.paper.image_quality import QualityMeter

CROSS_WEIGHTED_METRICS = ("SSIM", "PSNR")
MISSING_CROP = np.full((CROP_SIZE, CROP_SIZE, 3), FILL_GREY, np.uint8)
"""Stands for an output that does not exist, or that cannot be aligned."""


class Reconstructor(Protocol):
    """The interface of a demorpher under evaluation."""

    @property
    def modes(self) -> tuple[Mode, ...]: ...

    @property
    def framing(self) -> Framing: ...

    def reconstruct(self, morph: AlignedFace, reference: AlignedFace | None = None) -> list[np.ndarray]: ...


class DemorpherOutput(NamedTuple):
    aligned_crop: np.ndarray
    face: AlignedFace | None
    """None if no face is detected in `aligned_crop`."""


OutputFunction = Callable[[MorphSample, AlignedFace], list[DemorpherOutput]]
"""Takes a sample and its morph, and returns the outputs, or an empty list if it cannot produce any."""


@dataclass(frozen=True)
class IdentityScores:
    """One matcher's cosine similarities for a demorpher's outputs. NaN marks an output with no face."""

    source_scores: np.ndarray
    """[morph, output, source]: the similarity of the output to the source."""
    nearest_impostor_scores: np.ndarray
    """[morph, output, source]: the output's best score with an impostor, if it is paired with the source."""
    output_distances: np.ndarray
    """[morph]: the cosine distance between the morph's outputs."""

    @cached_property
    def output_indices(self) -> np.ndarray:
        return output_pairing.assign_outputs(self.source_scores)

    @property
    def genuine_scores(self) -> np.ndarray:
        """[morph, source]: the score of each source with its paired output."""
        return output_pairing.select_paired_scores(self.source_scores, self.output_indices)

    @property
    def impostor_scores(self) -> np.ndarray:
        """[morph, source]: the impostor score of each source's paired output."""
        return output_pairing.select_paired_scores(self.nearest_impostor_scores, self.output_indices)

    @property
    def other_contributor_scores(self) -> np.ndarray:
        """[morph, source]: the score of each source's paired output with the morph's other source."""
        return output_pairing.select_paired_scores(self.source_scores[..., ::-1], self.output_indices)

    @property
    def mean_genuine_scores(self) -> np.ndarray:
        """[morph]: the mean of the genuine scores, where an output with no face scores 0."""
        return np.asarray(np.nan_to_num(self.genuine_scores).mean(axis=1))

    def select_morphs(self, mask: np.ndarray) -> IdentityScores:
        return IdentityScores(self.source_scores[mask], self.nearest_impostor_scores[mask], self.output_distances[mask])

    @staticmethod
    def merge_morphs(parts: Sequence[IdentityScores]) -> IdentityScores:
        """Concatenate `parts` along the morph axis."""
        return IdentityScores(
            np.concatenate([part.source_scores for part in parts]),
            np.concatenate([part.nearest_impostor_scores for part in parts]),
            np.concatenate([part.output_distances for part in parts]),
        )


@dataclass(frozen=True)
class Measurements:
    """All scores of the demorpher or baseline called `label` on one morph set."""

    label: str
    mode: Mode
    identity_scores: Mapping[str, IdentityScores]
    """By matcher."""
    quality_scores: Mapping[str, np.ndarray]
    """Each morph's PSNR, SSIM and LPIPS by metric name, under the pairing that maximizes PSNR."""
    cross_weighted_scores: Mapping[str, Mapping[str, np.ndarray]]
    """Each morph's cross-weighted PSNR and SSIM, by matcher and then by metric name."""
    inception_features: list[np.ndarray]
    """For each morph, one row of features for each output."""
    example_crops: Mapping[int, list[np.ndarray]]
    """The outputs for each of `MorphSet.example_samples`, by index."""


class _SampleScores(NamedTuple):
    identity_scores: dict[str, IdentityScores]
    """By matcher, with a morph axis of length 1."""
    quality_scores: dict[str, np.ndarray]
    """[output, source], by metric name."""
    inception_features: np.ndarray


def compute_psnr(first: np.ndarray, second: np.ndarray) -> float:
    """Return the PSNR of two uint8 images, in dB."""
    return float(cv2.PSNR(first, second))


def measure_demorpher(
    label: str,
    demorpher: Reconstructor,
    mode: Mode,
    morph_set: MorphSet,
    embedder: FaceEmbedder,
    meter: QualityMeter | None,
) -> Measurements:
    """Run `demorpher` in `mode` on each sample of `morph_set`, and score its outputs."""

    def generate_outputs(sample: MorphSample, morph: AlignedFace) -> list[DemorpherOutput]:
        reference = None
        if mode == "differential":
            reference = embedder.detect_face(morph_set.build_reference_image(sample))
            if reference is None:
                return []
        crops = demorpher.reconstruct(morph, reference)
        return [DemorpherOutput(crop, embedder.fit_reconstructed_face(crop)) for crop in crops]

    is_source_aligned = not demorpher.framing.detector
    return measure_outputs(
        label, mode, generate_outputs, morph_set, embedder, meter, is_source_aligned=is_source_aligned
    )


def measure_outputs(
    label: str,
    mode: Mode,
    generate_outputs: OutputFunction,
    morph_set: MorphSet,
    embedder: FaceEmbedder,
    meter: QualityMeter | None,
    *,
    is_source_aligned: bool = False,
) -> Measurements:
    """Score the outputs of `generate_outputs` against the source faces. Without `meter`, quality is PSNR alone.

    If `is_source_aligned`, an output is aligned like its source's crop, and is compared in the source's window.
    Otherwise it fills the morph's detector box, and is compared in the morph's window.
    """
    metrics: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {"PSNR": compute_psnr}
    if meter:
        metrics |= {"SSIM": meter.compute_ssim, "LPIPS": meter.compute_lpips}

    example_crops: dict[int, list[np.ndarray]] = {index: [] for index in morph_set.example_samples}

    def score_sample(sample: MorphSample) -> _SampleScores:
        outputs = generate_outputs(sample, sample.morph) if sample.morph else []
        if sample.index in example_crops:
            example_crops[sample.index] = [output.aligned_crop for output in outputs]
        # The paper's impostors exclude only the output's own subject and, if there is one, the reference's.
        if mode == "reference-free":
            source_rows = list(sample.source_rows)
            excluded_ids = [[subject_id] for subject_id in sample.subject_ids]
        else:
            source_rows = [sample.source_rows[1 - morph_set.choose_reference_contributor(sample)]]
            excluded_ids = [list(sample.subject_ids)]
        window_faces = [
            morph_set.source_faces[row] if is_source_aligned or not sample.morph else sample.morph
            for row in source_rows
        ]
        output_images = [
            [morph_set.framing.crop_to_window(output.aligned_crop, face) for face in window_faces] for output in outputs
        ]
        source_images = [morph_set.source_images[row] for row in source_rows]
        return _SampleScores(
            _score_identity(outputs, source_rows, excluded_ids, morph_set, embedder),
            {name: _score_quality(metric, output_images, source_images) for name, metric in metrics.items()},
            np.array([meter.extract_features(images[0]) for images in output_images] if meter else []),
        )

    sample_scores = embedder.map_items(f"{label}, {mode}", score_sample, morph_set.samples)
    return _combine_sample_scores(label, mode, sample_scores, example_crops)


def _score_identity(
    outputs: Sequence[DemorpherOutput],
    source_rows: list[int],
    excluded_ids: list[list[str]],
    morph_set: MorphSet,
    embedder: FaceEmbedder,
) -> dict[str, IdentityScores]:
    """Score one morph's `outputs` with each matcher. `excluded_ids[i]` are no impostors for source `source_rows[i]`."""
    sources = morph_set.source_embeddings
    is_excluded = np.array([np.isin(sources.subject_ids, subject_ids) for subject_ids in excluded_ids])
    faces = [output.face for output in outputs] if outputs else [None] * len(source_rows)
    probes = [embedder.embed_face(face) for face in faces]
    identity_scores = {}
    for matcher in embedder.embedding_models:
        scores = np.array([sources.compute_scores(matcher, probe) for probe in probes])
        impostor_scores = output_pairing.compute_impostor_scores(scores[:, None], is_excluded)
        distance = 1 - probes[0][matcher] @ probes[-1][matcher] if all(probes) else np.nan
        identity_scores[matcher] = IdentityScores(
            scores[:, source_rows][None], impostor_scores[None], np.array([distance])
        )
    return identity_scores


def _score_quality(
    metric: Callable[[np.ndarray, np.ndarray], float],
    output_images: list[list[np.ndarray]],
    source_images: list[np.ndarray],
) -> np.ndarray:
    """Return `metric(output_images[output][source], source_images[source])`, or all NaN if there are no outputs."""
    if not output_images:
        return np.full((len(source_images), len(source_images)), np.nan)
    return np.array([list(map(metric, images, source_images, strict=True)) for images in output_images])


def _combine_sample_scores(
    label: str, mode: Mode, samples: Sequence[_SampleScores], example_crops: Mapping[int, list[np.ndarray]]
) -> Measurements:
    identity_scores = {
        matcher: IdentityScores.merge_morphs([sample.identity_scores[matcher] for sample in samples])
        for matcher in samples[0].identity_scores
    }
    unpaired_quality = {
        name: np.stack([sample.quality_scores[name] for sample in samples]) for name in samples[0].quality_scores
    }
    output_indices = output_pairing.assign_outputs(unpaired_quality["PSNR"])
    quality_scores = {
        name: output_pairing.select_paired_scores(values, output_indices).mean(axis=1)
        for name, values in unpaired_quality.items()
    }
    cross_weighted_scores = {
        matcher: {
            name: output_pairing.compute_cross_weighted_quality(scores.source_scores, values)
            for name, values in unpaired_quality.items()
            if name in CROSS_WEIGHTED_METRICS
        }
        for matcher, scores in identity_scores.items()
    }
    inception_features = [sample.inception_features for sample in samples]
    return Measurements(
        label, mode, identity_scores, quality_scores, cross_weighted_scores, inception_features, example_crops
    )
