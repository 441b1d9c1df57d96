"""The decision policy: the thresholds that comparison scores are tested against."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, ConfigDict

from demorphctl.decision.decision import ScoreThresholds, SearchMode

TailProbabilityTable = Sequence[tuple[float, float]]
"""Pairs of a score and the fraction of searches in which a non-mated subject exceeds it, in ascending score order."""


class SimilarityThresholds(BaseModel):
    """The thresholds behind identity decisions and alerts.

    The bundled values are fitted on subjects photographed years apart. Calibration replaces them with the gallery's.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    identity_threshold: float
    """Above this identity score, a face that a search of the whole gallery found is the same person."""
    mated_threshold: float
    """Above this similarity, a face that is already known or suspected is the same person."""
    non_mated_threshold: float
    """A portrait and a bona fide photo with a lower similarity are non-mated."""
    min_contributor_similarity: float
    """A person with a lower similarity to the photo is not in it, even as one half of a morph."""
    min_residual_similarity: float
    """Minimum similarity between a person and the residual of an image after a better candidate is projected out."""
    bona_fide_threshold: float
    """Below this morph score, a single person explains the photo."""
    morph_alert_threshold: float
    """Above this morph score, a photo without a lead raises `Alert.MORPH_WITHOUT_LEAD`."""
    unattributed_morph_alert_threshold: float
    """The same, for a photo in which nobody was recognized, whose morph score is from the photo alone."""


@dataclass(frozen=True)
class DecisionPolicy:
    """All thresholds that `decide_outcome` applies."""

    similarity_thresholds: SimilarityThresholds
    score_thresholds: Mapping[SearchMode, ScoreThresholds] = field(default_factory=dict)
    """From calibration. Without them a decision has candidates and alerts, but no leads."""
    tail_probabilities: Mapping[SearchMode, TailProbabilityTable] = field(default_factory=dict)

    def get_p_value(self, mode: SearchMode, score: float) -> float | None:
        """Return the empirical probability that a non-mated subject reaches `score`, or None if `mode` is uncalibrated.

        The result is that of the highest tabulated score that `score` exceeds, so it is never an underestimate.
        """
        if mode not in self.tail_probabilities:
            return None
        table = self.tail_probabilities[mode]
        return min((probability for tabulated_score, probability in table if score > tabulated_score), default=1)
