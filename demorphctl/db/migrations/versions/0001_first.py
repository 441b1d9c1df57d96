"""The first schema. Like every released migration, it must keep its effect, so it imports nothing of the package."""

from typing import Any

from alembic import context, op
from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, Text

revision = "0001"
down_revision = None

type ColumnTypes = dict[str, Any]
SortableText = Text().with_variant(Text(collation="C"), "postgresql")


def create_table(name: str, *, key: ColumnTypes, required: ColumnTypes, optional: ColumnTypes | None = None) -> None:
    op.create_table(
        name,
        *(Column(column, column_type, primary_key=True, autoincrement=False) for column, column_type in key.items()),
        *(Column(column, column_type, nullable=False) for column, column_type in required.items()),
        *(Column(column, column_type) for column, column_type in (optional or {}).items()),
    )


def upgrade() -> None:
    context.config.attributes["queue"].create_tables(op.get_bind())
    create_table(
        "state",
        key={},
        required={"models": Text, "gallery_revision": Integer, "gallery_token": Text},
        optional={"calibration": Integer},
    )
    create_table(
        "audit",
        key={"entry": Integer},
        required={"time": Text, "operator": Text, "action": Text, "target": SortableText, "hash": Text},
        optional={"digest": Text},
    )
    create_table(
        "portraits",
        key={"id": SortableText},
        required={"subject": SortableText, "sha256": SortableText, "enrolled_at": Text, "embedding": LargeBinary},
    )
    create_table("faces", key={"portrait": SortableText}, required={"face": LargeBinary})
    create_table(
        "gallery_files", key={"source": SortableText}, required={"stamp": Text}, optional={"portrait": SortableText}
    )
    create_table("calibrations", key={"id": Integer}, required={"record": Text})
    create_table("batches", key={"name": SortableText}, required={"id": SortableText, "published": Boolean})
    create_table(
        "cases",
        key={"id": SortableText},
        required={
            "batch": SortableText,
            "file": SortableText,
            "source": SortableText,
            "submitted_at": Text,
            "run": Integer,
        },
        optional={
            "sha256": SortableText,
            "size": BigInteger,
            "label": SortableText,
            "applicant": SortableText,
            "reference_sha256": SortableText,
            "fault": Text,
            "fault_detail": Text,
            "replaced_by": SortableText,
            "waiting_since": Text,
            "outcome": Text,
            "reason": Text,
            "decided_at": Text,
        },
    )
    create_table("verdicts", key={"case_id": SortableText, "run": Integer}, required={"record": Text})
    create_table("leads", key={"case_id": SortableText, "subject": SortableText}, required={})
    create_table("tombstones", key={"hash": SortableText}, required={})
    op.create_index("audit_by_target", "audit", ["target", "entry"])
    op.create_index("portraits_by_subject", "portraits", ["subject", "id"])
    op.create_index("gallery_files_by_portrait", "gallery_files", ["portrait"])
    op.create_index("cases_in_order", "cases", ["batch", "file", "id"])
    op.create_index("cases_by_source", "cases", ["source"])
    op.create_index("cases_waiting", "cases", ["batch", "waiting_since"])
    op.create_index("leads_by_subject", "leads", ["subject"])
