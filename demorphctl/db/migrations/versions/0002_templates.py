"""Replace one matcher's embeddings with templates. Add metadata, gallery anomalies, findings, holds and users.

Portraits keep their bytes, because the audit log holds their digests. `state.describer` stays null, so the first
command that needs templates extracts them from the stored faces.
"""

import json
from datetime import datetime
from typing import Any

from alembic import op
from sqlalchemy import Boolean, Column, Double, Integer, LargeBinary, Text, text

revision = "0002"
down_revision = "0001"

type ColumnTypes = dict[str, Any]
SortableText = Text().with_variant(Text(collation="C"), "postgresql")
OUTCOMES = ("two_leads", "one_lead", "no_lead", "inconclusive", "unprocessable")
ALERT_FIELDS = {"photo_is_not_applicant": "matched_is_not_applicant", "photo_is_enrolled": "gallery_copies"}
ALERT_URGENCIES = {"photo_is_not_applicant": 8, "photo_is_enrolled": 7}
LEAD_URGENCY_OFFSET = 1000
SELECT_VERDICTS = text("select case_id, verdicts.run, cases.run, record from verdicts join cases on id = case_id")
UPDATE_SUMMARY = text(
    "update cases set urgency = :urgency, alerts = :alerts, review = :review, decided_at = :decided_at "
    "where id = :case_id"
)
INSERT_MENTION = text("insert into mentions values (:case_id, :run, :subject, :role)")
NEW_COLUMNS: dict[str, ColumnTypes] = {
    "state": {"describer": Text, "audited": Integer, "snapshot": Integer},
    "portraits": {"revision": Integer, "details": Text},
    "faces": {"picture": LargeBinary},
    "gallery_files": {"root": SortableText, "name": SortableText, "stated": Boolean},
    "batches": {"origin": SortableText},
    "cases": {
        "urgency": Double,
        "alerts": Text,
        "review": SortableText,
        "finding": Text,
        "details": Text,
        "redacted": Boolean,
        "reference_file": Text,
    },
}
NEW_INDEXES: dict[str, tuple[str, list[Any]]] = {
    "portraits_by_revision": ("portraits", ["revision"]),
    "portraits_by_content": ("portraits", ["sha256"]),
    "gallery_files_by_name": ("gallery_files", ["name"]),
    "cases_by_urgency": ("cases", [text("urgency desc"), "batch", "file", "id"]),
    "cases_by_review": ("cases", ["review", text("urgency desc"), "id"]),
    "cases_by_photo": ("cases", ["sha256"]),
    "cases_by_live_photo": ("cases", ["reference_sha256"]),
    "cases_by_label": ("cases", ["label"]),
    "cases_by_applicant": ("cases", ["applicant"]),
    "cases_by_replacement": ("cases", ["replaced_by"]),
    "mentions_by_subject": ("mentions", ["subject"]),
    "history_by_case": ("history", ["case_id"]),
    "history_by_subject": ("history", ["subject"]),
    "flaws_by_subject": ("flaws", ["subject"]),
    "findings_by_case": ("findings", ["case_id"]),
}


def create_table(name: str, *, key: ColumnTypes, required: ColumnTypes, optional: ColumnTypes | None = None) -> None:
    op.create_table(
        name,
        *(Column(column, column_type, primary_key=True, autoincrement=False) for column, column_type in key.items()),
        *(Column(column, column_type, nullable=False) for column, column_type in required.items()),
        *(Column(column, column_type) for column, column_type in (optional or {}).items()),
    )


def compute_summary(verdict: dict[str, Any]) -> dict[str, Any]:
    """Return the columns of `cases` that are derived from the 0.1.0 `verdict`."""
    alerts = [alert for alert, field in ALERT_FIELDS.items() if verdict[field]]
    lead_scores = [candidate["score"] for candidate in verdict["candidates"] if candidate["lead"]]
    if lead_scores:
        urgency = LEAD_URGENCY_OFFSET + max(lead_scores)
    elif alerts:
        urgency = ALERT_URGENCIES[alerts[0]]
    else:
        urgency = -OUTCOMES.index(verdict["outcome"])
    decided_at = datetime.fromisoformat(verdict["decided_at"]).isoformat(timespec="milliseconds")
    return {
        "urgency": urgency,
        "alerts": " ".join(alerts),
        "review": "new" if urgency > 0 else None,
        "decided_at": decided_at.replace("+00:00", "Z"),
    }


def list_subject_roles(verdict: dict[str, Any]) -> set[tuple[str, str]]:
    """Return (subject, role) for each subject in the 0.1.0 `verdict`."""
    subject_roles = {(verdict["applicant"], "applicant"), (verdict["matched"], "matched")}
    subject_roles |= {(subject, "same_photo") for subject in verdict["gallery_copies"]}
    candidates = verdict["candidates"]
    is_applicant_first = verdict["applicant"] or (verdict["mode"] == "applicant_known" and len(candidates) == 2)
    for index, candidate in enumerate(candidates):
        if candidate["lead"]:
            role = "lead"
        elif index == 0 and is_applicant_first:
            role = "applicant"
        elif candidate["subject"] == verdict["matched"]:
            role = "matched"
        else:
            role = "nearest"
        subject_roles.add((candidate["subject"], role))
    return {(subject, role) for subject, role in subject_roles if subject}


def populate_derived_data() -> None:
    """Fill `mentions` and the new summary columns of `cases` from the stored verdicts."""
    connection = op.get_bind()
    summaries = []
    mentions = []
    for case_id, run, current_run, record in connection.execute(SELECT_VERDICTS.execution_options(yield_per=500)):
        try:
            verdict = json.loads(record)
            for subject, role in list_subject_roles(verdict):
                mentions.append({"case_id": case_id, "run": run, "subject": subject, "role": role})
            if run == current_run:
                summaries.append(compute_summary(verdict) | {"case_id": case_id})
        except ValueError, LookupError, TypeError:
            continue  # A corrupt verdict must not prevent the upgrade. `verify` reports it.
    if summaries:
        connection.execute(UPDATE_SUMMARY, summaries)
    if mentions:
        connection.execute(INSERT_MENTION, mentions)


def upgrade() -> None:
    op.execute("alter table portraits rename column embedding to template")
    op.drop_table("leads")
    for table_name, columns in NEW_COLUMNS.items():
        for column, column_type in columns.items():
            op.add_column(table_name, Column(column, column_type))
    create_table("bona_fide", key={"id": SortableText}, required={"face": LargeBinary})
    create_table(
        "mentions",
        key={"case_id": SortableText, "run": Integer, "subject": SortableText, "role": SortableText},
        required={},
    )
    create_table(
        "templates",
        key={"id": SortableText},
        required={"describer": Text, "photo": LargeBinary},
        optional={"live": LargeBinary},
    )
    create_table(
        "history",
        key={"id": SortableText},
        required={"replaced_at": Text},
        optional={
            "details": Text,
            "case_id": SortableText,
            "subject": SortableText,
            "portrait": SortableText,
            "sha256": SortableText,
            "enrolled_at": Text,
            "face": LargeBinary,
            "picture": LargeBinary,
        },
    )
    create_table(
        "flaws",
        key={"id": SortableText},
        required={"flaw": SortableText, "subject": SortableText, "others": Text, "score": Double, "status": Text},
    )
    create_table(
        "findings",
        key={"id": SortableText},
        required={
            "case_id": SortableText,
            "run": Integer,
            "examiner": Text,
            "finding": Text,
            "note": Text,
            "time": Text,
        },
    )
    create_table(
        "holds",
        key={"id": SortableText},
        required={"reason": Text, "operator": Text, "time": Text},
        optional={"case_id": SortableText, "subject": SortableText},
    )
    create_table(
        "users", key={"id": SortableText}, required={"name": SortableText, "role": Text, "password_hash": Text}
    )
    create_table("claims", key={"case_id": SortableText}, required={"examiner": Text, "until": Text})
    populate_derived_data()
    for index_name, (table_name, index_columns) in NEW_INDEXES.items():
        op.create_index(index_name, table_name, index_columns)
