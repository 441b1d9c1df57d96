"""A morph detector's scores, and its error rates on the morphs whose attack potential is measured."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from demorphctl.errors import InputError
from demorphctl.evaluation.detection_tables import add_detection_table
from demorphctl.evaluation.input_tables import parse_score, read_rows
from demorphctl.evaluation.metrics import rates
from demorphctl.evaluation.results.document import Estimate, EvaluationResults

DEFAULT_BSCER = 0.1
_FOOTER_LABELS = {"```", "total", "grand total", "sum", "average", "mean"}
"""A sample's name needs no extension, so only its text tells a footer from a sample."""


@dataclass(frozen=True)
class MorphDetectorScores:
    """A morph detector's scores by file name. If `threshold` is None, it is set for `DEFAULT_BSCER`."""

    morphs: dict[str, float]
    bona_fide: dict[str, float]
    threshold: float | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and not np.isfinite(self.threshold):
            raise InputError(f"--mad-threshold must be a finite number, not {self.threshold}.")

    def get_morph_scores(self, morph_ids: Sequence[str]) -> np.ndarray:
        """Return the score of each of `morph_ids`, matched by file name, or else by the file name's stem."""
        scores_by_stem: dict[str, list[float]] = defaultdict(list)
        for filename, score in self.morphs.items():
            scores_by_stem[PurePosixPath(filename).stem].append(score)
        scores = []
        for morph_id in morph_ids:
            if morph_id in self.morphs:
                scores.append(self.morphs[morph_id])
                continue
            matches = scores_by_stem[PurePosixPath(morph_id).stem]
            if len(matches) != 1:
                raise InputError(f"The detector has {len(matches)} scores for morph {morph_id!r}; give it exactly one.")
            scores.append(matches[0])
        return np.array(scores)


def read_morph_scores(path: Path) -> dict[str, float]:
    """Read a table with the columns `file` and `morph_score`, such as `demorphctl results` writes."""
    scores: dict[str, float] = {}
    for row in read_rows(path, ["file"], ["morph_score"]):
        location = f"{path}, line {row.row_number}"
        if row["file"].casefold().strip(":") in _FOOTER_LABELS:
            raise InputError(f"{location} has the file {row['file']!r}, which looks like a footer; delete the row.")
        if row["file"] in scores:
            raise InputError(f"{location} repeats {row['file']!r}; keep one score for each file.")
        scores[row["file"]] = parse_score(row["morph_score"], location)
    return scores


def add_detector_tables(
    results: EvaluationResults, detector_scores: MorphDetectorScores, morph_ids: Sequence[str]
) -> np.ndarray:
    """Add the detector's error rates to `results`, and return whether it misses each of `morph_ids`."""
    morph_scores = detector_scores.get_morph_scores(morph_ids)
    bona_fide_scores = np.array(list(detector_scores.bona_fide.values()))
    scores = np.r_[morph_scores, bona_fide_scores]
    is_morph = np.arange(len(scores)) < len(morph_scores)
    add_detection_table(results, scores, is_morph, weights=np.ones((1, len(scores))))
    failure_count = np.isnan(scores).sum()
    if failure_count:
        results.warnings.append(f"The detector gave no score for {failure_count} samples; they count as bona fide.")

    if detector_scores.threshold is None:
        threshold = rates.find_threshold(bona_fide_scores, DEFAULT_BSCER)
        origin = f"for at most {DEFAULT_BSCER:.0%} BSCER"
    else:
        threshold = detector_scores.threshold
        origin = "given"
    results.ensure_table("operating-point", "The detector at its threshold").add_row(
        {"threshold": f"{threshold:g} ({origin})"},
        {
            "MACER": Estimate.from_values(rates.compute_macer(morph_scores, threshold), "share"),
            "BSCER": Estimate.from_values(rates.compute_bscer(bona_fide_scores, threshold), "share"),
        },
    )
    return ~(morph_scores > threshold)
