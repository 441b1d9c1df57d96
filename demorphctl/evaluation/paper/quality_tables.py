"""The paper's image quality table (VI), and the tables that compare each demorpher with the baselines."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from demorphctl.evaluation.metrics import rates
from demorphctl.evaluation.paper.measurements import CROSS_WEIGHTED_METRICS, Measurements
from demorphctl.evaluation.paper.morph_set import MorphSet
from demorphctl.evaluation.results.document import Estimate, EvaluationResults

if TYPE_CHECKING:
    from demorphctl.evaluation.paper.image_quality import QualityMeter

NOT_COMPUTED = Estimate(note="not computed")


def add_quality_tables(
    results: EvaluationResults, morph_set: MorphSet, models: Sequence[Measurements], meter: QualityMeter | None
) -> None:
    """Add the plain and the cross-weighted image quality of `models`, for each morphing method."""
    quality_table = results.ensure_table(
        "quality",
        "Table VI: image quality",
        "Against the true faces, paired as suits PSNR. FID describes a whole set, so it has no interval.",
    )
    cross_weighted_table = results.ensure_table(
        "cross-weighted",
        "Biometrically cross-weighted image quality",
        "Match score times quality, summed over a morph's outputs under the better pairing (arXiv 2501.12319).",
    )
    source_features = np.array([meter.extract_features(image) for image in morph_set.source_images] if meter else [])
    for method, mask in morph_set.method_masks.items():
        for model in models:
            keys = {"mode": model.mode, "method": method, "model": model.label}
            estimates = {"FID": NOT_COMPUTED}
            for metric in ("SSIM", "LPIPS", "PSNR"):
                estimates[metric] = _estimate_mean(model.quality_scores.get(metric), mask, morph_set)
            if meter and not meter.supports_metric("LPIPS"):
                estimates["LPIPS"] = NOT_COMPUTED
            if meter and meter.supports_metric("FID"):
                output_features = [row for index in np.flatnonzero(mask) for row in model.inception_features[index]]
                estimates["FID"] = Estimate.from_values(meter.compute_fid(source_features, np.array(output_features)))
            quality_table.add_row(keys, estimates)
            for matcher, scores in model.cross_weighted_scores.items():
                cross_weighted_table.add_row(
                    keys | {"matcher": matcher},
                    {metric: _estimate_mean(scores.get(metric), mask, morph_set) for metric in CROSS_WEIGHTED_METRICS},
                )


def add_gain_tables(
    results: EvaluationResults, morph_set: MorphSet, models: Sequence[Measurements], baselines: Sequence[Measurements]
) -> None:
    """Add the identity similarity and PSNR of `models` and `baselines`, and their paired differences."""
    closeness_table = results.ensure_table(
        "closeness",
        "Closeness to the true faces",
        "Identity is the mean cosine similarity of each output to its true face; an output with no face scores 0.",
    )
    gain_table = results.ensure_table(
        "gains",
        "What each model adds to doing nothing",
        "The model less the baseline, morph by morph. A gain is established only if its whole interval is above zero.",
    )
    for method, mask in morph_set.method_masks.items():
        for model in (*models, *baselines):
            closeness_table.add_row(
                {"mode": model.mode, "method": method, "model": model.label},
                {column: _estimate_mean(scores, mask, morph_set) for column, scores in _get_closeness(model).items()},
            )
        for model in models:
            model_scores = _get_closeness(model)
            for baseline in baselines:
                gain_table.add_row(
                    {"mode": model.mode, "method": method, "model": model.label, "baseline": baseline.label},
                    {
                        column: _estimate_mean(model_scores[column] - baseline_scores, mask, morph_set)
                        for column, baseline_scores in _get_closeness(baseline).items()
                    },
                )


def _get_closeness(model: Measurements) -> dict[str, np.ndarray]:
    """Return each morph's mean genuine score for each matcher, and its PSNR, by column name."""
    columns = {f"identity, {matcher}": scores.mean_genuine_scores for matcher, scores in model.identity_scores.items()}
    return columns | {"PSNR, dB": model.quality_scores["PSNR"]}


def _estimate_mean(scores: np.ndarray | None, mask: np.ndarray, morph_set: MorphSet) -> Estimate:
    if scores is None:
        return NOT_COMPUTED
    return Estimate.from_values(rates.compute_mean(scores[mask], morph_set.weights[:, mask]))
