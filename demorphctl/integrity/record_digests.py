"""Compute, log and verify the digests of individual records. Every `table` here is a key of `RECORD_SPECS`.

Verify a record before updating it. Otherwise the update would log a valid digest for tampered content.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from sqlalchemy import ColumnElement, Connection, Integer, Label, Row, Select, Table, Text, bindparam, cast, select

from demorphctl.db import schema
from demorphctl.errors import IntegrityError
from demorphctl.integrity.audit_log import (
    AuditAction,
    AuditedWorkspace,
    append_audit_entries,
    filter_by_target_prefix,
    select_latest_digest,
)
from demorphctl.integrity.record_specs import RECORD_SPECS

ROWS_PER_FETCH = 200


class NamedFields(Protocol):
    """A SQLAlchemy row or a named tuple."""

    def _asdict(self) -> Mapping[str, Any]: ...


type Record = Mapping[str, Any] | NamedFields
"""Values by column name. The order of the fields and any extra fields are ignored."""


def compute_record_digest(table: Table, record: Record) -> str:
    """Return the digest of `record`, which belongs to `table`."""
    spec = RECORD_SPECS[table]
    values = _to_mapping(record)
    added_groups = list(spec.added_fields)
    while added_groups and all(values[name] is None for name in added_groups[-1]):
        added_groups.pop()
    return spec.hash_function([values[name] for group in (spec.fields, *added_groups) for name in group])


def format_target(table: Table, record: Record) -> str:
    """Return the audit target of `record`, such as `verdict:74a44270bcd5dce0/1`."""
    spec = RECORD_SPECS[table]
    values = _to_mapping(record)
    return f"{spec.target_prefix}:" + "/".join(str(values[name]) for name in spec.key_fields)


def verify_record_digest(connection: Connection, table: Table, record: Record) -> None:
    """Raise `IntegrityError` unless the digest of `record` equals the latest digest that was logged for it."""
    logged_digest = connection.scalar(select(select_latest_digest(format_target(table, record))))
    if compute_record_digest(table, record) != logged_digest:
        raise _build_integrity_error(table, record)


def log_records(
    workspace: AuditedWorkspace, connection: Connection, action: AuditAction, table: Table, records: Iterable[Record]
) -> None:
    """Log the digest of each of `records`, in the transaction that inserts or updates them."""
    targets = ((format_target(table, record), compute_record_digest(table, record)) for record in records)
    append_audit_entries(workspace, connection, action, targets)


def log_deletions(
    workspace: AuditedWorkspace, connection: Connection, action: AuditAction, table: Table, records: Iterable[Record]
) -> None:
    """Log that `records` were deleted. Each record needs only its key fields."""
    append_audit_entries(workspace, connection, action, ((format_target(table, record), None) for record in records))


def upsert_rows(
    workspace: AuditedWorkspace,
    connection: Connection,
    action: AuditAction,
    table: Table,
    rows: Iterable[Mapping[str, Any]],
) -> None:
    """Insert and log `rows`, replacing any row with the same `id`. A missing column is stored as null."""
    complete_rows = [{column.name: row.get(column.name) for column in table.c} for row in rows]
    if not complete_rows:
        return
    delete_by_id = table.delete().where(table.c.id == bindparam("row_id"))
    connection.execute(delete_by_id, [{"row_id": row["id"]} for row in complete_rows])
    connection.execute(table.insert(), complete_rows)
    log_records(workspace, connection, action, table, complete_rows)


def delete_rows(
    workspace: AuditedWorkspace,
    connection: Connection,
    action: AuditAction,
    table: Table,
    condition: ColumnElement[bool],
) -> int:
    """Delete the rows of `table` that match `condition`, log the deletions, and return the row count."""
    keys = connection.execute(select(*_get_key_columns(table)).where(condition)).all()
    if keys:
        connection.execute(table.delete().where(condition))
        log_deletions(workspace, connection, action, table, keys)
    return len(keys)


def select_records(table: Table) -> Select[Any]:
    """Return a query for the complete records of `table`. A portrait's record includes its row in `faces`."""
    if table is schema.portraits:
        faces = schema.faces
        return select(table, faces.c.face, faces.c.picture).join(faces, faces.c.portrait == table.c.id)
    return select(table)


def select_logged_digest(table: Table) -> Label[Any]:
    """Return the column `logged_digest`, to be added to a query on `table`."""
    return select_latest_digest(_build_target_expression(table)).label("logged_digest")


def matches_logged_digest(table: Table, row: Row[Any]) -> bool:
    """Return whether `row`, from a query that includes `select_logged_digest(table)`, is unaltered."""
    return bool(compute_record_digest(table, row) == row.logged_digest)


def iter_checked_rows(
    connection: Connection, table: Table, *conditions: ColumnElement[bool]
) -> Iterator[tuple[Row[Any], bool]]:
    """Yield (row, is_valid) for each record of `table` that matches `conditions`, ordered by key."""
    query = select_records(table).add_columns(select_logged_digest(table))
    query = query.where(*conditions).order_by(*_get_key_columns(table))
    for row in connection.execute(query.execution_options(yield_per=ROWS_PER_FETCH)):
        yield row, matches_logged_digest(table, row)


def read_verified_rows(connection: Connection, table: Table, *conditions: ColumnElement[bool]) -> list[dict[str, Any]]:
    """Return the records that match `conditions`, ordered by key. Raise `IntegrityError` if one is altered."""
    records = []
    # Fetched completely first, so that an error leaves no cursor open.
    for row, is_valid in list(iter_checked_rows(connection, table, *conditions)):
        if not is_valid:
            raise _build_integrity_error(table, row)
        record = row._asdict()
        del record["logged_digest"]
        records.append(record)
    return records


def find_missing_records(connection: Connection, table: Table) -> Iterator[str]:
    """Yield the key of each record that is absent from `table` although no deletion was logged for it."""
    prefix = RECORD_SPECS[table].target_prefix
    target = schema.audit.c.target
    logged_targets = select(target).where(filter_by_target_prefix(prefix), select_latest_digest(target).is_not(None))
    stored_targets = select_records(table).with_only_columns(_build_target_expression(table))
    for missing_target in connection.scalars(logged_targets.except_(stored_targets)).all():
        yield missing_target.removeprefix(f"{prefix}:")


def _to_mapping(record: Record) -> Mapping[str, Any]:
    return record if isinstance(record, Mapping) else record._asdict()


def _get_key_columns(table: Table) -> list[ColumnElement[Any]]:
    return [table.c[name] for name in RECORD_SPECS[table].key_fields]


def _build_target_expression(table: Table) -> ColumnElement[str]:
    """Return the SQL equivalent of `format_target`."""
    first_part, *other_parts = (
        cast(column, Text) if isinstance(column.type, Integer) else column for column in _get_key_columns(table)
    )
    expression: ColumnElement[str] = f"{RECORD_SPECS[table].target_prefix}:" + first_part
    for part in other_parts:
        expression = expression + "/" + part
    return expression


def _build_integrity_error(table: Table, record: Record) -> IntegrityError:
    description = RECORD_SPECS[table].description.format(table=table.name, **_to_mapping(record))
    return IntegrityError(f"{description} has been altered: run `demorphctl verify`, and restore a backup.")
