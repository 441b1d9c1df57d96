"""The calibration record and its storage. A record names no subject, and loading one needs no numerical library.

Superseded calibrations stay in the database, because each verdict refers to the one that it used.
"""

import math
from collections.abc import Mapping
from operator import not_
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field
from sqlalchemy import Connection

from demorphctl.calibration.tails import ExponentialTail
from demorphctl.db import schema
from demorphctl.db.schema import calibrations
from demorphctl.decision.decision import SearchMode, Thresholds
from demorphctl.decision.policy import DecisionPolicy, SimilarityThresholds, TailProbabilityTable
from demorphctl.errors import IntegrityError
from demorphctl.integrity.record_digests import log_records, read_verified_rows
from demorphctl.workspace.state import WorkspaceState, read_state
from demorphctl.workspace.workspace import Workspace

if TYPE_CHECKING:
    from demorphctl.search.fusion import ScoreFusion

DEFAULT_FALSE_LEAD_RATE = 0.01
DEFAULT_FALSE_ALERT_RATE = 0.01
MIN_SUBJECTS = 4
MAX_GALLERY_GROWTH = 1.2
"""The factor by which a gallery may grow before recalibration. Until then, `build_policy` raises the thresholds."""


class Calibration(BaseModel):
    """The thresholds of one gallery for one set of models. The field names are the stored JSON keys."""

    false_lead_rate: float
    supported_rate: float
    """The lowest false-lead rate that can be measured on a gallery of this size."""
    seed: int
    subjects: int
    """The number of subjects at the time of calibration."""
    models: dict[str, str]
    """The hash of each model, by role."""
    thresholds: dict[SearchMode, Thresholds] = {}
    chances: dict[SearchMode, TailProbabilityTable] = {}
    # A calibration of 0.2.0 or earlier has none of the fields below, and is serialized without them.
    false_alert_rate: float | None = Field(default=None, exclude_if=not_)
    fusion_weights: dict[str, float] | None = Field(default=None, exclude_if=not_)
    similarity_thresholds: SimilarityThresholds | None = Field(default=None, exclude_if=not_)
    """This and `fusion_weights` replace the bundled values. They are None if the gallery is too small to fit them."""
    tail_scale: float = Field(default=0, exclude_if=not_)
    """The increase of a score threshold that lowers its false-lead rate by the factor e."""
    link_tails: list[ExponentialTail] = Field(default=[], exclude_if=not_)
    """Non-mated scores between hidden faces, by the number of photos in the pair with no known applicant."""

    @property
    def usable(self) -> bool:
        """Whether the calibration has thresholds, without which there are no leads."""
        return bool(self.thresholds)

    @property
    def is_checked_on_real_photos(self) -> bool:
        return any(thresholds.false_lead_rate.basis != "simulated" for thresholds in self.thresholds.values())

    @property
    def unusable_reason(self) -> str:
        """The message for the user when `usable` is false."""
        remedy = "enrol more subjects"
        if self.subjects >= MIN_SUBJECTS:
            suggested_rate = math.ceil(self.supported_rate * 1000) / 1000
            remedy += f", or run `demorphctl calibrate --false-lead-rate {suggested_rate:g}`"
        return f"A gallery of {self.subjects} cannot support a false-lead rate of {self.false_lead_rate:g}: {remedy}."

    def build_fusion(self, bundled_fusion: ScoreFusion) -> ScoreFusion:
        """Return `bundled_fusion` with this gallery's weights and similarity thresholds."""
        values = {"weights": self.fusion_weights, "similarity_thresholds": self.similarity_thresholds}
        return bundled_fusion.model_copy(update={name: value for name, value in values.items() if value})

    def build_policy(self, bundled_thresholds: SimilarityThresholds, subject_count: int = 0) -> DecisionPolicy:
        """Return the policy for a gallery that now has `subject_count` subjects.

        False leads grow in proportion to the gallery, so the score thresholds rise by what cancels any growth.
        """
        growth = max(1, subject_count / max(1, self.subjects))
        shift = math.ceil(100 * self.tail_scale * math.log(growth)) / 100
        thresholds = {mode: _shift_thresholds(values, shift) for mode, values in self.thresholds.items()}
        chances = {
            mode: [(score + shift, probability) for score, probability in table] for mode, table in self.chances.items()
        }
        return DecisionPolicy(self.similarity_thresholds or bundled_thresholds, thresholds, chances)

    def is_valid_for(self, model_hashes: Mapping[str, str], subject_count: int) -> bool:
        """Return whether this calibration still applies to `model_hashes` and a gallery of `subject_count` subjects."""
        if self.models != model_hashes:
            return False
        if not self.usable:
            return subject_count == self.subjects
        return self.subjects / MAX_GALLERY_GROWTH**2 <= subject_count <= self.subjects * MAX_GALLERY_GROWTH


def _shift_thresholds(thresholds: Thresholds, shift: float) -> Thresholds:
    values = thresholds.model_dump(include={"lead", "single", "partnered"}, exclude_none=True)
    return thresholds.model_copy(update={name: round(value + shift, 4) for name, value in values.items()})


def read_calibration(connection: Connection, state: WorkspaceState) -> Calibration | None:
    """Return the calibration that `state` refers to, or `None` if the workspace was never calibrated.

    Raise `IntegrityError` if its row is missing or does not match the audit log.
    """
    if state.calibration is None:
        return None
    rows = read_verified_rows(connection, calibrations, calibrations.c.id == state.calibration)
    if not rows:
        raise IntegrityError(
            f"Calibration {state.calibration} has been altered or deleted: "
            "run `demorphctl verify`, and restore a backup."
        )
    return Calibration.model_validate_json(rows[0]["record"])


def store_calibration(workspace: Workspace, connection: Connection, calibration: Calibration) -> None:
    """Store `calibration` under the next id, and make it the active calibration."""
    calibration_id = (read_state(connection).calibration or 0) + 1
    row = {"id": calibration_id, "record": calibration.model_dump_json()}
    connection.execute(calibrations.insert().values(row))
    connection.execute(schema.state.update().values(calibration=calibration_id))
    log_records(workspace, connection, "calibrated", calibrations, [row])
