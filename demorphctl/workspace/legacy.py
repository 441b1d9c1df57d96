"""Readers for data that earlier releases stored.

These records are covered by digests in the audit log, so a migration cannot rewrite them. Their shorter digests are
handled by `RecordSpec.added_fields`.
"""

import json
from datetime import datetime
from typing import Any, Protocol

from sqlalchemy import ColumnElement, Connection

from demorphctl.db.ids import derive_id, format_timestamp
from demorphctl.db.schema import calibrations, cases, history
from demorphctl.decision.decision import Alert, Role
from demorphctl.integrity.audit_log import AuditedWorkspace
from demorphctl.integrity.record_digests import iter_checked_rows, log_records, read_verified_rows

_ALERT_FIELDS = {Alert.PHOTO_IS_NOT_APPLICANT: "matched_is_not_applicant", Alert.PHOTO_IS_ENROLLED: "gallery_copies"}
"""The field of a 0.1.0 verdict that implies each alert."""


class CaseIdFields(Protocol):
    """The fields of a case from which 0.1.0 derived its id."""

    @property
    def id(self) -> str: ...
    @property
    def file(self) -> str: ...
    @property
    def sha256(self) -> str | None: ...
    @property
    def applicant(self) -> str | None: ...
    @property
    def reference_sha256(self) -> str | None: ...
    @property
    def label(self) -> str | None: ...


def has_legacy_case_id(case: CaseIdFields) -> bool:
    """Return whether the id of `case` was derived as in 0.1.0, without an unreadable file's path and signature."""
    return case.id == derive_id(case.file, case.sha256, case.applicant, case.reference_sha256, case.label)


def upgrade_verdict_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the 0.1.0 verdict `record` with its alerts and its candidates' roles, which were not stored."""
    alerts = [alert for alert, field in _ALERT_FIELDS.items() if record[field]]
    candidates = [
        candidate | {"role": _infer_role(record, index)} for index, candidate in enumerate(record["candidates"])
    ]
    return record | {"alerts": alerts, "candidates": candidates}


def _infer_role(record: dict[str, Any], candidate_index: int) -> Role:
    candidate = record["candidates"][candidate_index]
    if candidate["lead"]:
        return Role.LEAD
    # An applicant who was identified from the live capture was also listed first, followed by a second candidate.
    was_identified = record["mode"] == "applicant_known" and len(record["candidates"]) == 2
    if candidate_index == 0 and (record["applicant"] or was_identified):
        return Role.APPLICANT
    if candidate["subject"] == record["matched"]:
        return Role.MATCHED
    return Role.NEAREST


def build_history_condition(decided_at: datetime) -> ColumnElement[bool]:
    """Return a condition for the superseded portraits that were enrolled at `decided_at`.

    A 0.1.0 verdict does not list the portraits that were compared, so they are inferred from its time.
    """
    timestamp = format_timestamp(decided_at)
    return (history.c.enrolled_at <= timestamp) & (history.c.replaced_at > timestamp)


def is_enrolled_after(enrolled_at: str, decided_at: datetime) -> bool:
    """Return whether a portrait with the timestamp `enrolled_at` is newer than a 0.1.0 verdict of `decided_at`."""
    return enrolled_at > format_timestamp(decided_at)


def assign_application_ids(workspace: AuditedWorkspace, connection: Connection) -> None:
    """Assign each replaced case of formats 1 and 2 to the application of the case that finally replaced it.

    An altered case gets no new digest, so that `verify` still reports it.
    """
    checked_rows = list(iter_checked_rows(connection, cases, cases.c.replaced_by.is_not(None)))
    successor_ids = {row.id: row.replaced_by for row, _ in checked_rows}
    for row, is_valid in checked_rows:
        application_id = row.id
        visited_ids = set()
        while application_id in successor_ids and application_id not in visited_ids:
            visited_ids.add(application_id)
            application_id = successor_ids[application_id]
        connection.execute(cases.update().where(cases.c.id == row.id).values(application=application_id))
        if is_valid:
            log_records(workspace, connection, "upgraded", cases, [row._asdict() | {"application": application_id}])


def redact_legacy_calibrations(workspace: AuditedWorkspace, connection: Connection) -> None:
    """Remove the gallery's mean embedding from 0.1.0 calibrations.

    An erased subject's embedding could be recovered from that mean by subtracting the remaining subjects' embeddings.
    """
    for calibration in read_verified_rows(connection, calibrations, calibrations.c.record.contains('"space":{')):
        record = json.dumps(json.loads(calibration["record"]) | {"space": None}, separators=(",", ":"))
        connection.execute(calibrations.update().where(calibrations.c.id == calibration["id"]).values(record=record))
        log_records(workspace, connection, "redacted", calibrations, [calibration | {"record": record}])


def upgrade_erasure_journal(content: bytes) -> bytes:
    """Return the journal's `content` as JSON. 0.1.0 left an empty file, which means that only a vacuum is due."""
    return content or b"{}"
