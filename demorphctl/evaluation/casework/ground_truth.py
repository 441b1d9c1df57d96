"""The ground truth of a batch, and its join with the decision on each photo."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Self

import numpy as np

from demorphctl.decision.decision import Decision, Outcome
from demorphctl.errors import InputError
from demorphctl.evaluation.input_tables import parse_score, read_rows
from demorphctl.inputs.identifiers import sanitize_id
from demorphctl.inputs.tabular.table_io import TableRow

VERDICT_COLUMNS = ["candidate_1", "candidate_2", "score_1", "score_2", "lead_1", "lead_2"]
OPTIONAL_VERDICT_COLUMNS = ["morph_score", "alerts", "by_chance_1", "by_chance_2"]


@dataclass(frozen=True)
class GroundTruth:
    """One row of truth.csv: the subjects in a photo, and whether each is enrolled in the gallery."""

    file: str
    condition: str
    applicant: str
    hidden: str
    """The hidden contributor's id. Empty for a bona fide photo."""
    applicant_enrolled: bool
    hidden_enrolled: bool
    row: TableRow

    @property
    def filename(self) -> str:
        return PurePosixPath(self.file).name

    @property
    def is_morph(self) -> bool:
        return bool(self.hidden)

    @property
    def subject_ids(self) -> list[str]:
        return [self.applicant, self.hidden] if self.is_morph else [self.applicant]


@dataclass(frozen=True)
class ScoredPhoto:
    """A photo's ground truth and the decision on it.

    The defaults describe a photo with no verdict or an unprocessable one, which counts as a miss.
    """

    truth: GroundTruth
    is_processed: bool = False
    candidate_scores: dict[str, float] = field(default_factory=dict)
    """By subject id. NaN for a candidate that has no score."""
    candidate_p_values: dict[str, float] = field(default_factory=dict)
    """The verdict's `by_chance`, by subject id."""
    leads: frozenset[str] = frozenset()
    has_alert: bool = False
    morph_score: float = np.nan

    @classmethod
    def from_decision(cls, truth: GroundTruth, decision: Decision) -> Self:
        candidates = decision.candidates
        return cls(
            truth,
            is_processed=decision.outcome != Outcome.UNPROCESSABLE,
            candidate_scores={
                candidate.subject: np.nan if candidate.score is None else candidate.score for candidate in candidates
            },
            candidate_p_values={
                candidate.subject: candidate.by_chance for candidate in candidates if candidate.by_chance is not None
            },
            leads=frozenset(decision.leads),
            has_alert=bool(decision.alerts),
            morph_score=np.nan if decision.morph_score is None else decision.morph_score,
        )

    @classmethod
    def from_verdict_row(cls, truth: GroundTruth, row: TableRow) -> Self:
        """Build a scored photo from a `row` of the CSV that `demorphctl results` writes."""

        def parse_cell(column: str) -> float:
            return parse_score(row[column], f"{row.table_path}, row {row.row_number}, column {column!r}")

        subject_ids = {rank: row[f"candidate_{rank}"] for rank in (1, 2) if row[f"candidate_{rank}"]}
        return cls(
            truth,
            is_processed=row["outcome"] != Outcome.UNPROCESSABLE,
            candidate_scores={subject_id: parse_cell(f"score_{rank}") for rank, subject_id in subject_ids.items()},
            candidate_p_values={
                subject_id: parse_cell(f"by_chance_{rank}") for rank, subject_id in subject_ids.items()
            },
            leads=frozenset({row["lead_1"], row["lead_2"]} - {""}),
            has_alert=bool(row["alerts"]),
            morph_score=parse_cell("morph_score"),
        )

    @property
    def has_wrong_lead(self) -> bool:
        """Whether a lead is not a contributor. A lead asserts a morph, so every lead on a bona fide photo is wrong."""
        if not self.truth.is_morph:
            return bool(self.leads)
        return bool(self.leads - set(self.truth.subject_ids))

    @property
    def max_non_mated_score(self) -> float:
        """The highest score of a candidate who is not in the photo, or NaN if there is none."""
        return float(np.fmax.reduce([np.nan, *self._select_non_mated(self.candidate_scores)]))

    @property
    def min_non_mated_p_value(self) -> float:
        """The lowest p-value of a candidate who is not in the photo, or NaN if there is none."""
        return float(np.fmin.reduce([np.nan, *self._select_non_mated(self.candidate_p_values)]))

    def _select_non_mated(self, values_by_subject: dict[str, float]) -> list[float]:
        return [value for subject_id, value in values_by_subject.items() if subject_id not in self.truth.subject_ids]


def read_ground_truth(path: Path) -> list[GroundTruth]:
    """Read a table with the columns `file`, `applicant`, `hidden`, `enrolled` and, optionally, `condition`."""
    truths: dict[str, GroundTruth] = {}
    for row in read_rows(path, ["file", "applicant"], ["hidden", "enrolled"], ["condition"]):
        if row["file"] in truths:
            raise row.make_error("file", "an earlier row has the same file")
        truths[row["file"]] = GroundTruth(
            file=row["file"],
            condition=(row["condition"] or "morph") if row["hidden"] else "bona fide",
            applicant=sanitize_id(row["applicant"]),
            hidden=sanitize_id(row["hidden"]),
            applicant_enrolled=_contains_id(row["enrolled"], row["applicant"]),
            hidden_enrolled=_contains_id(row["enrolled"], row["hidden"]),
            row=row,
        )
    return list(truths.values())


def score_verdicts(verdicts_path: Path, truth_path: Path) -> list[ScoredPhoto]:
    """Join each row of the table `truth_path` with its row of the batch CSV `verdicts_path`.

    Rows are matched by path, or else by file name.
    """
    rows_by_filename: dict[str, list[TableRow]] = defaultdict(list)
    for row in read_rows(verdicts_path, ["file", "outcome"], VERDICT_COLUMNS, OPTIONAL_VERDICT_COLUMNS):
        rows_by_filename[PurePosixPath(row["file"]).name].append(row)
    truths = read_ground_truth(truth_path)
    if not any(rows_by_filename[truth.filename] for truth in truths):
        raise InputError(
            f"No file of {truth_path} has a verdict in {verdicts_path}; check that they are of the same batch."
        )
    photos = []
    for truth in truths:
        filename_matches = rows_by_filename[truth.filename]
        matches = [row for row in filename_matches if row["file"] == truth.file] or filename_matches
        if len(matches) > 1:
            raise truth.row.make_error(
                "file", f"{len(matches)} verdicts have this name; export one batch, or give the file's path"
            )
        photos.append(ScoredPhoto.from_verdict_row(truth, matches[0]) if matches else ScoredPhoto(truth))
    return photos


def _contains_id(id_list: str, subject_id: str) -> bool:
    """Return whether the space-separated `id_list` contains `subject_id`, which may itself contain spaces."""
    return bool(subject_id) and f" {subject_id} " in f" {id_list} "
