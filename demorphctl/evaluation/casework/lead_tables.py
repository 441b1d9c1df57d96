"""Tables of how often the hidden contributor becomes a lead (TPIR), and how often a non-mated subject does (FPIR).

docs/accuracy.md defines each measure.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from demorphctl.evaluation.casework.ground_truth import ScoredPhoto
from demorphctl.evaluation.casework.subject_groups import Demographics, format_group_title, iter_groups
from demorphctl.evaluation.detection_tables import add_detection_table
from demorphctl.evaluation.metrics import rates
from demorphctl.evaluation.metrics.bootstrap import resample_subjects, select_group_weights
from demorphctl.evaluation.results.document import Estimate, EvaluationResults, Plot

HIDDEN_SWEPT_FPIR = 0.01
"""The measure `hidden_swept` is the TPIR at this FPIR."""
P_VALUE_LEVELS = (0.1, 0.01)
FPIR_OPERATING_POINTS = (0.01, 0.05, 0.1)


def compute_measure_outcomes(photos: Sequence[ScoredPhoto]) -> dict[str, list[bool]]:
    """Return, for each summary measure, one boolean for each of the `photos` in that measure's denominator."""
    mated = [photo for photo in photos if photo.truth.hidden_enrolled]
    non_mated = [photo for photo in photos if not photo.truth.hidden_enrolled]
    both_enrolled = [photo for photo in mated if photo.truth.applicant_enrolled]
    threshold = rates.find_threshold(np.array([photo.max_non_mated_score for photo in non_mated]), HIDDEN_SWEPT_FPIR)
    outcomes = {
        "processed": [photo.is_processed for photo in photos],
        "pair": [set(photo.candidate_scores) == set(photo.truth.subject_ids) for photo in both_enrolled],
        "hidden_found": [photo.truth.hidden in photo.candidate_scores for photo in mated],
        "hidden_swept": [photo.candidate_scores.get(photo.truth.hidden, -np.inf) > threshold for photo in mated],
        "hidden_lead": [photo.truth.hidden in photo.leads for photo in mated],
        "false_lead": [photo.has_wrong_lead for photo in non_mated],
        "wrong_lead": [photo.has_wrong_lead for photo in photos],
        "false_alert": [photo.has_alert for photo in photos if not photo.truth.is_morph],
    }
    for level in P_VALUE_LEVELS:
        outcomes[f"by_chance under {level}"] = [photo.min_non_mated_p_value < level for photo in non_mated]
    return outcomes


def add_summary_table(results: EvaluationResults, photos_by_search: Mapping[str, Sequence[ScoredPhoto]]) -> None:
    """Add a table with one row for each summary measure and one column for each key of `photos_by_search`."""
    note = "`hidden_swept` uses a threshold set afterwards, for 1% false leads on these same photos."
    table = results.ensure_table("trial", "The trial's measures", note)
    estimates_by_measure: dict[str, dict[str, Estimate]] = {}
    for search_name, photos in photos_by_search.items():
        for measure, outcomes in compute_measure_outcomes(photos).items():
            fraction = float(np.mean(outcomes)) if outcomes else None
            estimate = Estimate(value=fraction, unit="share", note=f"{sum(outcomes)} of {len(outcomes)}")
            estimates_by_measure.setdefault(measure, {})[search_name] = estimate
    for measure, estimates in estimates_by_measure.items():
        table.add_row({"measure": measure}, estimates)


def add_lead_tables(
    results: EvaluationResults, photos: Sequence[ScoredPhoto], demographics: Demographics, seed: int
) -> None:
    """Add the lead rates of each group of `photos`, and the morph detection rates. `seed` seeds the bootstrap."""
    weights = resample_subjects([photo.truth.subject_ids for photo in photos], seed)
    _add_verdict_lead_table(results, photos, demographics, weights)
    _add_swept_lead_table(results, photos, demographics, weights)

    unprocessed_count = sum(not photo.is_processed for photo in photos)
    if unprocessed_count:
        results.warnings.append(f"Photos with no verdict or an unprocessable one: {unprocessed_count}. Each is a miss.")
    morph_scores = np.array([photo.morph_score for photo in photos])
    is_morph = np.array([photo.truth.is_morph for photo in photos])
    if np.isfinite(morph_scores).any() and is_morph.any() and not is_morph.all():
        methods = [photo.truth.condition for photo in photos]
        subsets = {"hidden person not enrolled": np.array([not photo.truth.hidden_enrolled for photo in photos])}
        add_detection_table(results, morph_scores, is_morph, weights, methods, subsets)
    else:
        results.warnings.append("MACER and BSCER are not computed: they need morphs, bona fide photos and morph_score.")


def _list_groups(
    photos: Sequence[ScoredPhoto], demographics: Demographics, weights: np.ndarray
) -> list[tuple[str, str, np.ndarray, np.ndarray]]:
    """Return each group's attribute, label, photo mask and bootstrap weights.

    A photo is grouped by its hidden contributor if that subject is enrolled, and otherwise by its applicant.
    """
    subject_ids = [photo.truth.hidden if photo.truth.hidden_enrolled else photo.truth.applicant for photo in photos]
    conditions = [photo.truth.condition for photo in photos]
    return [
        (attribute, label, in_group, select_group_weights(weights, subject_ids, in_group))
        for attribute, label, in_group in iter_groups(conditions, subject_ids, demographics)
    ]


def _add_verdict_lead_table(
    results: EvaluationResults, photos: Sequence[ScoredPhoto], demographics: Demographics, weights: np.ndarray
) -> None:
    """Add the lead rates at the thresholds that the verdicts were decided with."""
    table = results.ensure_table(
        "leads",
        "Leads, as the verdicts give them",
        "A false lead is counted among the photos with no enrolled hidden person. "
        "Sex and ethnicity are the hidden person's where that person is enrolled, and otherwise the applicant's.",
    )
    is_mated = np.array([photo.truth.hidden_enrolled for photo in photos])
    hidden_is_candidate = np.array([photo.truth.hidden in photo.candidate_scores for photo in photos])
    hidden_is_lead = np.array([photo.truth.hidden in photo.leads for photo in photos])
    has_wrong_lead = np.array([photo.has_wrong_lead for photo in photos])
    for attribute, label, in_group, group_weights in _list_groups(photos, demographics, weights):
        mated = in_group & is_mated
        non_mated = in_group & ~is_mated
        estimates = {
            "hidden enrolled": Estimate.from_values(mated.sum(), "count"),
            "hidden is a candidate": _estimate_rate(hidden_is_candidate, mated, group_weights),
            "hidden lead": _estimate_rate(hidden_is_lead, mated, group_weights),
            "other photos": Estimate.from_values(non_mated.sum(), "count"),
            "false lead": _estimate_rate(has_wrong_lead, non_mated, group_weights),
            "wrong lead, of all": _estimate_rate(has_wrong_lead, in_group, group_weights),
        }
        table.add_row({"by": attribute, "group": label}, estimates)


def _estimate_rate(outcomes: np.ndarray, mask: np.ndarray, weights: np.ndarray) -> Estimate:
    return Estimate.from_values(rates.compute_mean(outcomes[mask], weights[:, mask]), "share")


def _add_swept_lead_table(
    results: EvaluationResults, photos: Sequence[ScoredPhoto], demographics: Demographics, weights: np.ndarray
) -> None:
    """Add the TPIR at each of `FPIR_OPERATING_POINTS`, with its curves, unless no hidden contributor is enrolled."""
    is_mated = np.array([photo.truth.hidden_enrolled for photo in photos])
    if not is_mated.any():
        return
    note = "The hidden-lead rate at one threshold for all groups, set afterwards on these same verdicts."
    table = results.ensure_table("leads-swept", "Leads, at a chosen false-lead rate", note)
    hidden_scores = np.array([photo.candidate_scores.get(photo.truth.hidden, np.nan) for photo in photos])
    non_mated_scores = np.array([photo.max_non_mated_score for photo in photos])
    thresholds_by_fpir = {
        fpir: rates.find_thresholds(non_mated_scores[~is_mated], fpir, weights[:, ~is_mated])
        for fpir in FPIR_OPERATING_POINTS
    }
    plots: dict[str, Plot] = {}
    for attribute, label, in_group, group_weights in _list_groups(photos, demographics, weights):
        mated = in_group & is_mated
        non_mated = in_group & ~is_mated
        if not mated.any():
            continue
        estimates = {}
        for fpir, thresholds in thresholds_by_fpir.items():
            group_thresholds = thresholds[: len(group_weights)]  # A small group has no resamples.
            tpir = rates.compute_acceptance_rate(hidden_scores[mated], group_thresholds, group_weights[:, mated])
            estimates[f"at {fpir:.0%} false leads"] = Estimate.from_operating_point(tpir, fpir, (~is_mated).sum())
        table.add_row({"by": attribute, "group": label}, estimates)
        if not non_mated.any():
            continue
        if attribute not in plots:
            title = format_group_title("Hidden leads against false leads", attribute)
            plots[attribute] = results.add_plot(Plot(title=title, x_label="false leads, %", y_label="hidden leads, %"))
        fpir_curve, fnir_curve = rates.compute_error_tradeoff(hidden_scores[mated], non_mated_scores[non_mated])
        plots[attribute].add_line(label, 100 * fpir_curve, 100 * (1 - fnir_curve))
