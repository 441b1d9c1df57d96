"""The steps common to all erasures: one journaled transaction, followed by a vacuum of the database's files."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from sqlalchemy import Connection

from demorphctl.cases.export import get_batch_file_path, publish_batches
from demorphctl.db.schema import batches, metadata
from demorphctl.erasure.journal import ErasureJournal, write_journal
from demorphctl.errors import InfrastructureError
from demorphctl.files import PARTIAL_SUFFIX
from demorphctl.workspace.workspace import Workspace

CHECKPOINT_RETRY_SECONDS = 0.1


class ErasureTransaction:
    """The open transaction of an erasure."""

    def __init__(self, workspace: Workspace, connection: Connection, exit_stack: ExitStack) -> None:
        self.connection = connection
        self.has_begun = False
        self._workspace = workspace
        self._exit_stack = exit_stack

    def begin(self, journal: ErasureJournal) -> None:
        """Write `journal`, which remains until the vacuum ends. Call before the first deletion, never in a dry run."""
        self._exit_stack.enter_context(write_journal(self._workspace, journal))
        self.has_begun = True
        self._workspace.delete_rollback_copy()


@contextmanager
def open_erasure_transaction(workspace: Workspace, *, dry_run: bool = False) -> Iterator[ErasureTransaction]:
    """Yield a transaction, read-only if `dry_run`. If an erasure began in it, republish the batches and vacuum.

    Files are deleted inside the transaction. If it fails, the rows and the journal remain, so it can be replayed.
    """
    with ExitStack() as exit_stack:
        if not dry_run:
            exit_stack.enter_context(workspace.lock("evidence"))
        with workspace.read_transaction() if dry_run else workspace.write_transaction() as connection:
            erasure = ErasureTransaction(workspace, connection, exit_stack)
            yield erasure
        if erasure.has_begun:
            publish_batches(workspace)
            vacuum_database(workspace)


def delete_batch_files(workspace: Workspace, connection: Connection, batch_names: Iterable[str]) -> None:
    """Delete the CSV files of `batch_names`. Each is published again once its batch has no waiting case."""
    for name in batch_names:
        get_batch_file_path(workspace, name).unlink(missing_ok=True)
        connection.execute(batches.update().where(batches.c.name == name).values(published=False))
    for partial_path in workspace.ensure_directory("batches").glob(f".*{PARTIAL_SUFFIX}"):
        partial_path.unlink()


def vacuum_database(workspace: Workspace) -> None:
    """Remove deleted rows from free pages, from the unused space in other pages, and from the write-ahead log."""
    with workspace.database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        if workspace.database.dialect == "postgresql":
            connection.exec_driver_sql(f"vacuum (full, analyze) {', '.join(metadata.tables)}")
        else:
            _vacuum_sqlite(connection, workspace.settings.database_patience)


def _vacuum_sqlite(connection: Connection, timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    connection.exec_driver_sql(f"pragma busy_timeout = {timeout_seconds * 1000:.0f}")
    # An automatic checkpoint runs without the write lock, whereas the explicit one below holds it.
    connection.exec_driver_sql("pragma wal_autocheckpoint = 0")
    connection.exec_driver_sql("vacuum")
    # Restore the connection's defaults.
    connection.exec_driver_sql("pragma wal_autocheckpoint = 1000")
    connection.exec_driver_sql("pragma busy_timeout = 500")
    while connection.exec_driver_sql("pragma wal_checkpoint(truncate)").scalar():  # 1 means busy.
        if time.monotonic() > deadline:
            raise InfrastructureError(
                f"The records are deleted, but after database_patience={timeout_seconds:g} seconds a reader still "
                "keeps copies in the database's write-ahead log: run this again when it has finished."
            )
        time.sleep(CHECKPOINT_RETRY_SECONDS)
