"""Erasures that a legal hold has postponed. `recovery` finishes each when its hold has ended."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from sqlalchemy import Connection

from demorphctl.db.ids import generate_id
from demorphctl.db.schema import deferred_erasures
from demorphctl.integrity.record_digests import delete_rows, read_verified_rows, upsert_rows
from demorphctl.workspace.workspace import Workspace


class DeferredErasure(NamedTuple):
    """A row of `deferred_erasures`, without its random `id` and `salt`."""

    operation: Literal["remove_subject", "redact_id", "redact_face", "redact_applicant", "purge_case"]
    """`redact_id` removes `subject` from one case. `redact_face` and `redact_applicant` are for a case in which an
    erased subject is involved or is the applicant."""
    subject: str | None = None
    case_id: str | None = None


def read_deferred_erasures(connection: Connection) -> dict[DeferredErasure, str]:
    """Return the row id of each deferred erasure."""
    return {
        DeferredErasure(row["operation"], row["subject"], row["case_id"]): row["id"]
        for row in read_verified_rows(connection, deferred_erasures)
    }


def defer_erasures(workspace: Workspace, connection: Connection, erasures: Iterable[DeferredErasure]) -> None:
    """Store those of `erasures` that are not stored yet."""
    new_erasures = set(erasures) - read_deferred_erasures(connection).keys()
    rows = (erasure._asdict() | {"id": generate_id(), "salt": generate_id()} for erasure in new_erasures)
    upsert_rows(workspace, connection, "deferred", deferred_erasures, rows)


def delete_deferred_erasures(
    workspace: Workspace, connection: Connection, erasures: Collection[DeferredErasure]
) -> None:
    """Delete `erasures`, in the transaction that carries them out."""
    row_ids = [row_id for erasure, row_id in read_deferred_erasures(connection).items() if erasure in erasures]
    delete_rows(workspace, connection, "purged", deferred_erasures, deferred_erasures.c.id.in_(row_ids))
