"""Fit score thresholds so that the target false-lead rate holds in every group of calibration cases.

A group is all cases with the same `PhotoKind` and `ApplicantData`.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from demorphctl.calibration.simulation import ApplicantData, CalibrationCase, PhotoKind
from demorphctl.calibration.tails import (
    ExponentialTail,
    count_allowed_errors,
    get_upper_quantile,
    select_threshold,
    supports_rate,
)
from demorphctl.decision.decision import Decision, ErrorRate, ScoreThresholds, SearchMode, Thresholds
from demorphctl.decision.identity import is_applicant_in_photo
from demorphctl.decision.outcome import decide_outcome
from demorphctl.decision.policy import DecisionPolicy, SimilarityThresholds, TailProbabilityTable

_UNPAIRED_RATE_FRACTION = 0.7
"""If no contributor is enrolled, a non-mated subject can become a lead alone or as part of a pair. This fraction of the
target rate is allotted to the first."""
_TAIL_PROBABILITIES = [mantissa * 10.0**-power for power in range(1, 7) for mantissa in (9, 7, 5, 3, 2, 1.5, 1)]
"""The values that `by_chance` can take, besides 1 and the lowest probability that the calibration supports."""

CaseGroups = dict[tuple[PhotoKind, ApplicantData], list[CalibrationCase]]


def fit_thresholds(
    cases: Iterable[CalibrationCase], target_rate: float, similarity_thresholds: SimilarityThresholds
) -> dict[SearchMode, Thresholds]:
    """Return, for each search mode, the lowest thresholds at which every group of `cases` meets `target_rate`."""
    groups_by_mode = _group_cases(cases, similarity_thresholds)
    photo_only = _ThresholdFitter("photo_only", groups_by_mode["photo_only"], target_rate, similarity_thresholds)
    applicant_known = _ThresholdFitter(
        "applicant_known", groups_by_mode["applicant_known"], target_rate, similarity_thresholds
    )
    enrolled_groups = []
    unenrolled_groups = []
    for (_, applicant_data), group in photo_only.groups.items():
        if applicant_data is ApplicantData.CLAIM:
            unenrolled_groups.append(group)
        else:
            enrolled_groups.append(group)

    single_threshold = max(_fit_single_threshold(group, target_rate) for group in unenrolled_groups)
    initial = ScoreThresholds(lead=0, single=single_threshold, match=similarity_thresholds.bona_fide_threshold)
    applicant_known_thresholds = applicant_known.minimize_threshold("lead", initial, applicant_known.groups.values())
    photo_only_thresholds = photo_only.minimize_threshold("lead", initial, enrolled_groups)
    photo_only_thresholds = photo_only.minimize_threshold("partnered", photo_only_thresholds, unenrolled_groups)
    photo_only_thresholds = photo_only.fit_morph_threshold(photo_only_thresholds)
    return {
        "photo_only": photo_only.attach_error_rate(photo_only_thresholds),
        "applicant_known": applicant_known.attach_error_rate(applicant_known_thresholds),
    }


def tabulate_tail_probabilities(
    cases: Iterable[CalibrationCase], policy: DecisionPolicy, subject_count: int
) -> dict[SearchMode, TailProbabilityTable]:
    """Tabulate, for each search mode, the probability that a non-mated candidate exceeds a score in the worst group.

    The lowest probability is limited by the size of the largest group and by `subject_count`.
    """
    tables: dict[SearchMode, TailProbabilityTable] = {}
    for mode, groups in _group_cases(cases, policy.similarity_thresholds).items():
        scores_by_group = [
            sorted(_compute_max_non_mated_score(case, policy) for case in group) for group in groups.values()
        ]
        sample_size = min(subject_count, max(map(len, scores_by_group)))
        min_probability = 1 / (sample_size + 1)
        probabilities = [probability for probability in _TAIL_PROBABILITIES if probability > min_probability]
        table = []
        for probability in (*probabilities, min_probability):
            score = max(get_upper_quantile(scores, probability) for scores in scores_by_group)
            if math.isfinite(score):
                table.append((score, float(f"{probability:.3g}")))
        tables[mode] = table
    return tables


def fit_tail_scale(cases: Iterable[CalibrationCase], policy: DecisionPolicy) -> float:
    """Return the increase of a threshold that lowers the false-lead rate of the morphs in `cases` by the factor e."""
    scores = sorted(_compute_max_non_mated_score(case, policy) for case in cases if case.photo_kind is PhotoKind.MORPH)
    top_scores = [score for score in scores[-2 - len(scores) // 20 :] if math.isfinite(score)]
    return ExponentialTail.fit(top_scores, len(scores)).scale if len(top_scores) > 1 else 0


def estimate_error_rate(counts: Iterable[tuple[int, int]], target_rate: float, real_photo_count: int) -> ErrorRate:
    """Return the rate of the group whose 95% interval has the highest upper bound.

    `counts` has the number of errors and of cases of each group.
    """
    from scipy.stats import binomtest

    results = [binomtest(error_count, case_count) for error_count, case_count in counts]
    worst_result = max(results, key=lambda result: result.proportion_ci().high)
    interval = worst_result.proportion_ci()
    return ErrorRate(
        target=target_rate,
        measured=worst_result.statistic,
        interval=(round(interval.low, 5), round(interval.high, 5)),
        cases=worst_result.n,
        basis="checked_on_real_photos" if supports_rate(real_photo_count, target_rate) else "simulated",
    )


@dataclass(frozen=True)
class _ThresholdFitter:
    """Fit the thresholds of one search mode by counting the false leads that `decide_outcome` gives."""

    mode: SearchMode
    groups: CaseGroups
    target_rate: float
    similarity_thresholds: SimilarityThresholds

    def minimize_threshold(
        self,
        field_name: Literal["lead", "partnered"],
        thresholds: ScoreThresholds,
        groups: Collection[list[CalibrationCase]],
    ) -> ScoreThresholds:
        """Return `thresholds` with `field_name` set to the lowest value at which all `groups` meet the target rate.

        The values tried are the contributors' scores, rounded up to hundredths. None is below `thresholds.lead`.
        """
        values = {thresholds.lead}
        for group in groups:
            for case in group:
                values.update(max(math.ceil(score * 100) / 100, thresholds.lead) for score in _get_pair_scores(case))
        sorted_values = sorted(values)

        def replace_threshold(value: float) -> ScoreThresholds:
            return thresholds.model_copy(update={field_name: value})

        # The highest value is not tested: it is the result if no lower one meets the target.
        index = bisect_left(
            sorted_values[:-1], True, key=lambda value: self._is_within_target(replace_threshold(value), groups)
        )
        return replace_threshold(sorted_values[index])

    def fit_morph_threshold(self, thresholds: ScoreThresholds) -> ScoreThresholds:
        """Return `thresholds` with `morph` set, if there are enough real photos and they still meet the target rate.

        `morph` allows a lead without a second contributor. Only real photos of enrolled subjects show how much a bona
        fide renewal can differ from the enrolled portrait, so simulated cases cannot set it.
        """
        real_cases = self.groups.get((PhotoKind.REAL, ApplicantData.PORTRAIT), [])
        renewal_morph_scores = [
            case.scores.photo_only_pair.first.morph_score
            for case in real_cases
            if case.scores.photo_only_pair and _get_unpaired_score(case) > thresholds.single
        ]
        if not supports_rate(len(renewal_morph_scores), self.target_rate):
            return thresholds
        morph_threshold = max(
            select_threshold(renewal_morph_scores, self.target_rate / 2),
            self.similarity_thresholds.bona_fide_threshold,
        )
        relaxed_thresholds = thresholds.model_copy(update={"morph": morph_threshold})
        return relaxed_thresholds if self._is_within_target(relaxed_thresholds, [real_cases]) else thresholds

    def attach_error_rate(self, thresholds: ScoreThresholds) -> Thresholds:
        """Return `thresholds` with the false-lead rate of the worst group."""
        counts = [(self._count_false_leads(thresholds, group), len(group)) for group in self.groups.values()]
        real_count = sum(len(group) for (photo_kind, _), group in self.groups.items() if photo_kind is PhotoKind.REAL)
        error_rate = estimate_error_rate(counts, self.target_rate, real_count)
        return Thresholds(**thresholds.model_dump(), false_lead_rate=error_rate)

    def _is_within_target(self, thresholds: ScoreThresholds, groups: Collection[list[CalibrationCase]]) -> bool:
        return all(
            self._count_false_leads(thresholds, group) <= count_allowed_errors(len(group), self.target_rate)
            for group in groups
        )

    def _count_false_leads(self, thresholds: ScoreThresholds, group: list[CalibrationCase]) -> int:
        policy = DecisionPolicy(self.similarity_thresholds, {self.mode: thresholds})
        return sum(_has_false_lead(case, decide_outcome(case.scores, policy)) for case in group)


def _group_cases(
    cases: Iterable[CalibrationCase], similarity_thresholds: SimilarityThresholds
) -> dict[SearchMode, CaseGroups]:
    """Group `cases` by search mode, then by photo kind and applicant data.

    The few cases whose claimed, enrolled applicant is not found in the photo are dropped. They fall back to the
    photo-only search, and so duplicate the `PORTRAIT` case of the same photo.
    """
    groups: dict[SearchMode, CaseGroups] = {"photo_only": defaultdict(list), "applicant_known": defaultdict(list)}
    for case in cases:
        if case.applicant_data in (ApplicantData.PORTRAIT, ApplicantData.CLAIM):
            groups["photo_only"][case.photo_kind, case.applicant_data].append(case)
        elif is_applicant_in_photo(case.scores.applicant_pair, case.scores.morph_score, similarity_thresholds):
            groups["applicant_known"][case.photo_kind, case.applicant_data].append(case)
    return groups


def _fit_single_threshold(unenrolled_cases: list[CalibrationCase], target_rate: float) -> float:
    """Return the threshold for a candidate's unpaired score, from cases in which every candidate is non-mated."""
    scores = [_get_unpaired_score(case) - case.scores.bona_fide_penalty for case in unenrolled_cases]
    return select_threshold(scores, _UNPAIRED_RATE_FRACTION * target_rate)


def _get_unpaired_score(case: CalibrationCase) -> float:
    pair = case.scores.photo_only_pair
    if pair is None or pair.first_unpaired_score is None:
        return 0
    return pair.first_unpaired_score


def _get_pair_scores(case: CalibrationCase) -> list[float]:
    pair = case.scores.applicant_pair or case.scores.photo_only_pair
    if pair is None:
        return []
    return [contributor.score for contributor in (pair.first, pair.second) if contributor]


def _has_false_lead(case: CalibrationCase, decision: Decision) -> bool:
    return any(case.photo_kind is not PhotoKind.MORPH or lead != case.applicant_id for lead in decision.leads)


def _compute_max_non_mated_score(case: CalibrationCase, policy: DecisionPolicy) -> float:
    scores = (
        candidate.score
        for candidate in decide_outcome(case.scores, policy).candidates
        if candidate.subject != case.applicant_id and candidate.score is not None
    )
    return max(scores, default=-math.inf)
