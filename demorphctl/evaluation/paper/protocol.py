"""The paper's evaluation protocol: measure any number of demorphers and the baselines, and build all tables."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING

from demorphctl.errors import UnavailableError, require_extra
from demorphctl.evaluation.face_embedder import FaceEmbedder
from demorphctl.evaluation.paper import match_tables, quality_tables
from demorphctl.evaluation.paper.baselines import (
    BRIGHTNESS_BASELINE_LABEL,
    measure_brightness_baseline,
    measure_copy_baseline,
)
from demorphctl.evaluation.paper.contact_sheets import add_contact_sheet
from demorphctl.evaluation.paper.measurements import Reconstructor, measure_demorpher
from demorphctl.evaluation.paper.morph_set import MorphSet
from demorphctl.evaluation.paper.output_files import OutputFiles
from demorphctl.evaluation.paper.published_figures import add_published_figures_table
from demorphctl.evaluation.results.document import EvaluationResults
from demorphctl.models.manifest import MODES

if TYPE_CHECKING:
    from demorphctl.evaluation.paper.image_quality import QualityMeter

TABLE_ORDER = (
    "gains",
    "paper",
    "closeness",
    "bias",
    "tmr-reference-free",
    "tmr-differential",
    "restoration",
    "quality",
    "cross-weighted",
    "distances",
    "separation",
    "models",
)


def load_quality_meter(results: EvaluationResults) -> QualityMeter | None:
    """Return a `QualityMeter`, or None without the extra `train`. Warn in `results` of each unavailable metric."""
    try:
        with require_extra("train"):
            from demorphctl.evaluation.paper.image_quality import QualityMeter
    except UnavailableError as error:
        results.warnings.append(f"FID, SSIM and LPIPS are not computed. {error}")
        return None
    meter = QualityMeter()
    results.warnings += [f"{metric} is not computed: {reason}." for metric, reason in meter.unavailable_metrics.items()]
    return meter


def add_paper_tables(
    results: EvaluationResults,
    morph_set: MorphSet,
    demorphers: Mapping[str, Reconstructor],
    embedder: FaceEmbedder,
    meter: QualityMeter | None,
    output_files: Mapping[str, OutputFiles] = MappingProxyType({}),
) -> None:
    """Add the paper's tables for `demorphers` and for other tools' `output_files`, both by label.

    Without `meter`, PSNR is the only image quality metric.
    """
    if any("differential" in files.modes for files in output_files.values()):
        morph_set = replace(morph_set, first_is_reference=True)
        results.settings["reference"] = "each morph's first source"
    for label, files in output_files.items():
        if missing_count := files.count_missing_files(morph_set):
            results.warnings.append(f"Output files that {label} lacks: {missing_count}. Each counts as a miss.")
    # A model whose input is the detector's box generates nothing outside it. If there is such a model, all rows are
    # measured inside the box, so that they stay comparable.
    box_framing = next((demorpher.framing for demorpher in demorphers.values() if demorpher.framing.detector), None)
    if box_framing:
        morph_set = replace(morph_set, framing=box_framing)
    results.settings["pixels compared"] = "inside the detector's box" if box_framing else "the whole chip"
    reference_free_copy = measure_copy_baseline("reference-free", morph_set, embedder, meter)
    match_tables.add_bias_table(results, morph_set, reference_free_copy)
    for mode in MODES:
        models = [
            measure_demorpher(label, demorpher, mode, morph_set, embedder, meter)
            for label, demorpher in demorphers.items()
            if mode in demorpher.modes
        ]
        models += [
            files.measure_files(label, mode, morph_set, embedder, meter)
            for label, files in output_files.items()
            if mode in files.modes
        ]
        if not models:
            continue
        add_contact_sheet(results, morph_set, models)
        if mode == "reference-free":
            brightness_baseline, offsets = measure_brightness_baseline(morph_set, embedder, meter)
            results.settings[BRIGHTNESS_BASELINE_LABEL] = ", ".join(
                f"by {offset} levels for {criterion}" for criterion, offset in offsets.items()
            )
            baselines = [reference_free_copy, brightness_baseline]
            match_tables.add_restoration_table(results, morph_set, models + baselines)
            match_tables.add_distance_table(results, morph_set, models + baselines)
        else:
            baselines = [measure_copy_baseline(mode, morph_set, embedder, meter)]
            match_tables.add_separation_table(results, morph_set, models + baselines)
        quality_tables.add_gain_tables(results, morph_set, models, baselines)
        quality_tables.add_quality_tables(results, morph_set, models + baselines, meter)
        match_tables.add_match_rate_table(results, morph_set, models + baselines)
        match_tables.add_model_comparison_table(results, morph_set, models + baselines)
    add_published_figures_table(results)
    positions = {name: position for position, name in enumerate(TABLE_ORDER)}
    results.tables.sort(key=lambda table: positions.get(table.name, len(positions)))
