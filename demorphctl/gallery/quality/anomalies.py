"""Store the anomalies that `gallery audit` finds, and queue the next audit. The table and the output say "flaw"."""

import json
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Self

from sqlalchemy import ColumnElement, Connection, select, true

from demorphctl.db.ids import generate_id
from demorphctl.db.schema import flaws, portraits
from demorphctl.errors import InputError
from demorphctl.integrity.record_digests import delete_rows, read_verified_rows, upsert_rows
from demorphctl.workspace.maintenance_jobs import has_pending_maintenance, start_maintenance
from demorphctl.workspace.state import increment_gallery_revision, read_state
from demorphctl.workspace.workspace import Workspace

# The stored values of the column `status`.
PENDING = "pending"
"""Found by an audit that has not finished."""
ACTIVE = "in_force"
"""Listed, and waiting for an operator's decision."""
CONFIRMED = "confirmed"
"""Listed, and applied to searches."""
DISMISSED = "dismissed"
"""Neither listed nor applied, until a portrait of an involved subject is deleted or `others` changes."""
INVALIDATED = "doubted"
"""A portrait of an involved subject was deleted. The next audit checks the subject again."""

_NEVER_AUDITED = -1
"""Used in place of the last audited gallery revision. It is stored in job keys."""


class AnomalyKind(StrEnum):
    """The values are public: scripts depend on them."""

    TWO_IDS = "two_ids"
    TWO_FACES = "two_faces"
    MORPH = "morph"


class GalleryAnomaly(NamedTuple):
    """A row of `gallery audit`. The field names are its column names."""

    flaw: AnomalyKind
    subject: str
    others: list[str]
    """The ids of the subjects that share a face with `subject`."""
    score: float
    status: str = "unconfirmed"
    """`unconfirmed` or `confirmed`. Only a confirmed anomaly changes searches."""

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        anomaly = cls(AnomalyKind(row["flaw"]), row["subject"], json.loads(row["others"]), row["score"])
        return anomaly._replace(status=CONFIRMED) if row["status"] == CONFIRMED else anomaly

    def to_row(self, status: str) -> dict[str, object]:
        return {
            "id": generate_id(),
            "salt": generate_id(),
            "flaw": self.flaw.value,
            "subject": self.subject,
            "others": json.dumps(self.others),
            "score": float(self.score),
            "status": status,
        }


def read_active_anomalies(connection: Connection) -> list[GalleryAnomaly]:
    """Return the unconfirmed and the confirmed anomalies, ordered by kind and then by descending score."""
    anomalies = map(
        GalleryAnomaly.from_row, read_verified_rows(connection, flaws, flaws.c.status.in_([ACTIVE, CONFIRMED]))
    )
    kinds = list(AnomalyKind)
    return sorted(anomalies, key=lambda anomaly: (kinds.index(anomaly.flaw), -anomaly.score, anomaly.subject))


def replace_anomalies(
    workspace: Workspace, connection: Connection, subject_ids: Collection[str], anomalies: Iterable[GalleryAnomaly]
) -> None:
    """Replace the stored anomalies of `subject_ids` with `anomalies`.

    An anomaly that is found again with the same `others` keeps its status. The rest are stored as pending.
    """
    old_rows = read_verified_rows(connection, flaws, flaws.c.subject.in_(subject_ids))
    obsolete_rows = {_get_content(row): row for row in old_rows if row["status"] != INVALIDATED}
    new_rows = []
    for anomaly in anomalies:
        row = anomaly.to_row(PENDING)
        if obsolete_rows.pop(_get_content(row), None) is None:
            new_rows.append(row)
    deleted_rows = [*obsolete_rows.values(), *(row for row in old_rows if row["status"] == INVALIDATED)]
    delete_rows(workspace, connection, "audited", flaws, flaws.c.id.in_(row["id"] for row in deleted_rows))
    upsert_rows(workspace, connection, "audited", flaws, new_rows)
    if any(row["status"] == CONFIRMED for row in deleted_rows):
        increment_gallery_revision(workspace, connection, keep_snapshot=True)


def _get_content(row: Mapping[str, Any]) -> tuple[str, str, str]:
    return row["flaw"], row["subject"], row["others"]


def activate_pending_anomalies(workspace: Workspace, connection: Connection) -> None:
    """List all pending anomalies, at the end of an audit."""
    pending_rows = read_verified_rows(connection, flaws, flaws.c.status == PENDING)
    upsert_rows(workspace, connection, "audited", flaws, (row | {"status": ACTIVE} for row in pending_rows))


def review_flaw(
    workspace: Workspace, subject: str, status: Literal["confirmed", "dismissed"], flaw: str | None = None
) -> None:
    """Set the `status` of the anomaly that is listed under `subject`. If there are several, `flaw` selects the kind."""
    if status not in (CONFIRMED, DISMISSED):
        raise InputError(f"status must be {CONFIRMED} or {DISMISSED}, not {status!r}.")
    is_reviewable = flaws.c.status.in_([ACTIVE, CONFIRMED, DISMISSED])
    has_subject = flaws.c.subject == unicodedata.normalize("NFC", subject)
    with workspace.write_transaction() as connection:
        all_rows = read_verified_rows(connection, flaws, has_subject, is_reviewable)
        rows = [row for row in all_rows if flaw in (None, row["flaw"])]
        if not rows:
            raise InputError(f"No such flaw is listed under the subject {subject}: see `demorphctl gallery audit`.")
        if len(rows) > 1:
            kinds = " or ".join(sorted(row["flaw"] for row in rows))
            raise InputError(f"The subject {subject} has {len(rows)} flaws: give --flaw {kinds}.")
        (row,) = rows
        if row["status"] == status:
            return
        upsert_rows(workspace, connection, status, flaws, [row | {"status": status}])
        if CONFIRMED in (status, row["status"]):
            increment_gallery_revision(workspace, connection, keep_snapshot=True)


def find_duplicate_ids(connection: Connection, subject_ids: set[str]) -> set[str]:
    """Return the other ids under which an audit has found the face of one of `subject_ids`."""
    duplicate_ids: set[str] = set()
    for anomaly in read_active_anomalies(connection):
        ids = {anomaly.subject, *anomaly.others}
        if anomaly.flaw is AnomalyKind.TWO_IDS and ids & subject_ids:
            duplicate_ids |= ids
    return duplicate_ids - subject_ids


def invalidate_anomalies(workspace: Workspace, connection: Connection, subject_ids: set[str]) -> None:
    """Invalidate the anomalies that involve `subject_ids`, whose portraits are about to be deleted.

    `others` is cleared, because the deletion may be an erasure.
    """
    invalidated_rows = [
        row | {"status": INVALIDATED, "others": "[]"}
        for row in read_verified_rows(connection, flaws)
        if subject_ids & {row["subject"], *json.loads(row["others"])}
    ]
    upsert_rows(workspace, connection, "audited", flaws, invalidated_rows)


def delete_orphaned_anomalies(workspace: Workspace, connection: Connection) -> None:
    """Delete the anomalies of subjects that have no portrait left."""
    is_enrolled = select(portraits.c.id).where(portraits.c.subject == flaws.c.subject).exists()
    delete_rows(workspace, connection, "removed", flaws, ~is_enrolled)


def build_audit_condition(since_revision: int) -> ColumnElement[bool]:
    """Return a condition for portraits enrolled after `since_revision` or whose subject has an invalidated anomaly."""
    if since_revision == _NEVER_AUDITED:
        return true()
    invalidated_subjects = select(flaws.c.subject).where(flaws.c.status == INVALIDATED)
    return (portraits.c.revision > since_revision) | portraits.c.subject.in_(invalidated_subjects)


def enqueue_gallery_audit(workspace: Workspace) -> bool:
    """Queue an audit of what has changed since the last one. Return whether an audit is now in the queue."""
    with workspace.write_transaction() as connection:
        state = read_state(connection)
        if has_pending_maintenance(workspace, connection, "audit"):
            return True
        since_revision = _NEVER_AUDITED if state.audited is None else state.audited
        if connection.scalar(select(portraits.c.id).where(build_audit_condition(since_revision)).limit(1)) is None:
            return False
        start_maintenance(workspace, connection, "audit", since_revision, state.gallery_revision)
        return True
