"""Checksums of the bookkeeping tables, which are logged as a whole under the target `table:NAME`.

A checksum is the sum of the rows' digests modulo 2**256, so an update reads only the rows that it changes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from sqlalchemy import ColumnElement, Connection, Table, select

from demorphctl.db import schema
from demorphctl.integrity.audit_log import AuditedWorkspace, append_audit_entries, select_latest_digest
from demorphctl.integrity.record_specs import hash_row_values

CHECKSUM_COLUMNS: Mapping[Table, tuple[str, ...]] = {
    schema.state: ("gallery_revision", "gallery_token", "describer", "audited", "snapshot"),
    schema.gallery_files: ("source", "stamp", "portrait", "root", "name", "stated"),
    schema.batches: ("name", "id", "origin"),
    schema.tombstones: ("hash",),
}
"""The hashed columns of each table. The names and their order are a stored format."""
CHECKSUM_MODULUS = 2**256


@contextmanager
def track_table_checksum(
    workspace: AuditedWorkspace, connection: Connection, table: Table, *conditions: ColumnElement[bool]
) -> Iterator[None]:
    """Log the new checksum of `table` if the block changes it. It may touch only rows that match `conditions`."""
    sum_before = _compute_digest_sum(connection, table, *conditions)
    yield
    difference = _compute_digest_sum(connection, table, *conditions) - sum_before
    if difference:
        _log_checksum(workspace, connection, table, (_read_logged_checksum(connection, table) or 0) + difference)


def initialize_table_checksums(workspace: AuditedWorkspace, connection: Connection) -> None:
    """Log the checksum of each table that has none yet, in a new or a just upgraded workspace."""
    for table in CHECKSUM_COLUMNS:
        if _read_logged_checksum(connection, table) is None:
            _log_checksum(workspace, connection, table, _compute_digest_sum(connection, table))


def matches_logged_checksum(connection: Connection, table: Table) -> bool:
    """Return whether the current rows of `table` have the latest logged checksum."""
    return _compute_digest_sum(connection, table) % CHECKSUM_MODULUS == _read_logged_checksum(connection, table)


def _compute_digest_sum(connection: Connection, table: Table, *conditions: ColumnElement[bool]) -> int:
    query = select(*(table.c[name] for name in CHECKSUM_COLUMNS[table])).where(*conditions)
    rows = connection.execute(query.execution_options(yield_per=1000))
    return sum(int(hash_row_values(row), 16) for row in rows)


def _read_logged_checksum(connection: Connection, table: Table) -> int | None:
    digest = connection.scalar(select(select_latest_digest(f"table:{table.name}")))
    if digest is None:
        return None
    try:
        return int(digest, 16)
    except ValueError:  # The audit entry is corrupt, which `verify` reports.
        return 0


def _log_checksum(workspace: AuditedWorkspace, connection: Connection, table: Table, checksum: int) -> None:
    digest = f"{checksum % CHECKSUM_MODULUS:064x}"
    append_audit_entries(workspace, connection, "listed", [(f"table:{table.name}", digest)])
