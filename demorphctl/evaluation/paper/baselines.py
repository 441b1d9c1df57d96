"""Baselines that output copies of the morph. A demorpher is useful only to the extent that it scores above them."""

from dataclasses import replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from demorphctl.evaluation.face_embedder import FaceEmbedder
from demorphctl.evaluation.metrics import output_pairing
from demorphctl.evaluation.paper.measurements import DemorpherOutput, Measurements, compute_psnr, measure_outputs
from demorphctl.evaluation.paper.morph_set import MorphSample, MorphSet
from demorphctl.faces.face import AlignedFace
from demorphctl.models.manifest import Mode

if TYPE_CHECKING:
    from demorphctl.evaluation.paper.image_quality import QualityMeter

COPY_BASELINE_LABELS: dict[Mode, str] = {"reference-free": "morph twice", "differential": "morph itself"}
BRIGHTNESS_BASELINE_LABEL = "lighter and darker"
PSNR_OFFSETS = range(1, 41)
"""The brightness offsets that are tried for PSNR, in grey levels of 255."""
IDENTITY_OFFSETS = (4, 8, 16, 24, 32, 48, 64)
"""The offsets that are tried for each matcher. They are few because each costs two embeddings for each morph."""


def measure_copy_baseline(
    mode: Mode, morph_set: MorphSet, embedder: FaceEmbedder, meter: QualityMeter | None
) -> Measurements:
    """Score the baseline whose every output is the unchanged morph."""
    return _measure_shifted_copies(COPY_BASELINE_LABELS[mode], mode, 0, morph_set, embedder, meter)


def measure_brightness_baseline(
    morph_set: MorphSet, embedder: FaceEmbedder, meter: QualityMeter | None
) -> tuple[Measurements, dict[str, int]]:
    """Score the baseline that outputs a lighter and a darker copy of the morph, at its best offsets on `morph_set`.

    Return the measurements and the offsets: the one for image quality under "PSNR", and one under each matcher.
    """
    psnr_offset = find_best_psnr_offset(morph_set, embedder)
    measurements = _measure_shifted_copies(
        BRIGHTNESS_BASELINE_LABEL, "reference-free", psnr_offset, morph_set, embedder, meter
    )
    scores_by_offset = {psnr_offset: measurements.identity_scores}
    for offset in IDENTITY_OFFSETS:
        if offset != psnr_offset:
            label = f"{BRIGHTNESS_BASELINE_LABEL} by {offset}"
            shifted = _measure_shifted_copies(label, "reference-free", offset, morph_set, embedder, meter=None)
            scores_by_offset[offset] = shifted.identity_scores
    best_offsets = {"PSNR": psnr_offset}
    best_scores = {}
    for matcher in embedder.embedding_models:
        _, best_offset = max(
            (scores[matcher].mean_genuine_scores.mean(), offset) for offset, scores in scores_by_offset.items()
        )
        best_offsets[matcher] = best_offset
        best_scores[matcher] = scores_by_offset[best_offset][matcher]
    return replace(measurements, identity_scores=best_scores), best_offsets


def shift_brightness(pixels: np.ndarray, offset: int) -> list[np.ndarray]:
    """Return two copies of `pixels`: one lighter and one darker by `offset` grey levels."""
    return [cv2.LUT(pixels, (np.arange(256) + shift).clip(0, 255).astype(np.uint8)) for shift in (offset, -offset)]


def find_best_psnr_offset(morph_set: MorphSet, embedder: FaceEmbedder) -> int:
    """Return the one of `PSNR_OFFSETS` that maximizes the brightness baseline's total PSNR on `morph_set`."""

    def score_offsets(sample: MorphSample) -> np.ndarray:
        if sample.morph is None:
            return np.zeros(len(PSNR_OFFSETS))
        sources = [morph_set.source_images[row] for row in sample.source_rows]
        image = morph_set.framing.crop_to_window(sample.morph.pixels, sample.morph)
        scores = np.array(
            [
                [[compute_psnr(output, source) for source in sources] for output in shift_brightness(image, offset)]
                for offset in PSNR_OFFSETS
            ]
        )
        paired_scores = output_pairing.select_paired_scores(scores, output_pairing.assign_outputs(scores))
        return np.asarray(paired_scores.sum(axis=1))

    total_scores = np.sum(embedder.map_items("Choosing a brightness", score_offsets, morph_set.samples), axis=0)
    return PSNR_OFFSETS[int(np.argmax(total_scores))]


def _measure_shifted_copies(
    label: str, mode: Mode, offset: int, morph_set: MorphSet, embedder: FaceEmbedder, meter: QualityMeter | None
) -> Measurements:
    output_count = 2 if mode == "reference-free" else 1

    def copy_morph(_sample: MorphSample, morph: AlignedFace) -> list[DemorpherOutput]:
        # The copies keep the morph's landmarks, so that a baseline has no detection failures.
        crops = shift_brightness(morph.pixels, offset)[:output_count]
        return [DemorpherOutput(crop, morph.with_pixels(crop)) for crop in crops]

    return measure_outputs(label, mode, copy_morph, morph_set, embedder, meter)
