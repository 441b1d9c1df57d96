"""Erasure orders: one file for each erasure, kept beside the workspace so that it outlives the restore of a backup.

The audit log lists the orders that the database has applied. Any other order is replayed by `recovery`.
"""

import hmac
import logging
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, ValidationError
from sqlalchemy import Connection, select

from demorphctl.db.ids import derive_id, generate_id
from demorphctl.db.schema import audit
from demorphctl.errors import IntegrityError
from demorphctl.files import sync_directory, write_atomic
from demorphctl.integrity.audit_log import append_audit_entries, filter_by_target_prefix
from demorphctl.workspace.workspace import Workspace

log = logging.getLogger(__name__)

ORDERS_DIRECTORY_SUFFIX = ".erasures"
_TARGET_PREFIX = "erasure"


class ErasureOrder(BaseModel):
    """What one erasure deleted, as opaque ids and hashes. The field names are a stored format."""

    cases: list[str] = []
    subject_hashes: list[str] = []
    """See `hash_subject_ids`."""
    applicant_cases: list[str] = []
    """The erased subjects' own cases, which a backup may hold under an id that was corrected later."""
    portraits: list[str] = []
    bona_fide: list[str] = []
    tombstones: list[str] = []


def hash_subject_ids(connection: Connection, subject_ids: Iterable[str]) -> dict[str, str]:
    """Return `subject_ids` by their HMAC. Without the workspace's database, a guess cannot be tested against one."""
    key = _read_workspace_key(connection).encode()
    return {hmac.digest(key, subject_id.encode(), "sha256").hex(): subject_id for subject_id in subject_ids}


def write_order(workspace: Workspace, connection: Connection, order: ErasureOrder) -> None:
    """Write `order`, and log it as applied in the transaction of `connection`."""
    order_id = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{generate_id()}"
    directory = _get_orders_directory(workspace, connection)
    try:
        for path in (directory.parent, directory):
            path.mkdir(0o700, exist_ok=True)
        write_atomic(directory / f"{order_id}.json", order.model_dump_json().encode(), sync=True)
        for path in (directory, directory.parent, directory.parent.parent):
            sync_directory(path)
    except OSError as error:  # The erasure itself must not depend on a directory outside the workspace.
        log.warning(
            "The erasure order was not written to %s (%s), so restoring a backup would undo this erasure: "
            "create that directory, owned by this user.",
            directory.parent,
            error.strerror,
        )
    else:
        log_order_as_applied(workspace, connection, order_id)


def log_order_as_applied(workspace: Workspace, connection: Connection, order_id: str) -> None:
    append_audit_entries(workspace, connection, "ordered", [(f"{_TARGET_PREFIX}:{order_id}", None)])


def iter_orders(workspace: Workspace, connection: Connection) -> Iterator[ErasureOrder]:
    """Yield all orders of `workspace`."""
    return map(read_order, _get_orders_directory(workspace, connection).glob("*.json"))


def list_unapplied_orders(workspace: Workspace, connection: Connection) -> list[Path]:
    """Return the paths of the orders that the audit log lacks, oldest first. An order's id is its file's stem."""
    paths = sorted(_get_orders_directory(workspace, connection).glob("*.json"))
    targets = set(connection.scalars(select(audit.c.target).where(filter_by_target_prefix(_TARGET_PREFIX))))
    return [path for path in paths if f"{_TARGET_PREFIX}:{path.stem}" not in targets]


def read_order(path: Path) -> ErasureOrder:
    try:
        return ErasureOrder.model_validate_json(path.read_bytes())
    except ValidationError:
        raise IntegrityError(f"The erasure order {path} is corrupt: repeat that erasure, and delete it.") from None


def _get_orders_directory(workspace: Workspace, connection: Connection) -> Path:
    """Each workspace has its own subdirectory, so that a new one at the same path does not inherit any order."""
    home = workspace.home.resolve()
    return home.parent / f"{home.name}{ORDERS_DIRECTORY_SUFFIX}" / derive_id(_read_workspace_key(connection))


def _read_workspace_key(connection: Connection) -> str:
    """Return the hash of the first audit entry, which a workspace shares with all of its backups."""
    return str(connection.scalar(select(audit.c.hash).order_by(audit.c.entry).limit(1)))
