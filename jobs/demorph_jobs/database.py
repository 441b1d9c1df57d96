"""Transactions with the same semantics on SQLite and PostgreSQL, which retry while the database is unavailable."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from sqlite3 import SQLITE_BUSY
from typing import Any, Literal

from sqlalchemy import URL, Connection, create_engine, event
from sqlalchemy.exc import DBAPIError, OperationalError

from demorph_jobs.file_lock import lock_file

log = logging.getLogger(__name__)

type TransactionKind = Literal["read", "write", "exclusive_write"]

BEGIN_STATEMENTS: dict[str, dict[TransactionKind, tuple[str, ...]]] = {
    "sqlite": {
        "read": ("begin", "pragma schema_version"),
        "write": ("begin immediate",),
        "exclusive_write": ("begin immediate",),
    },
    "postgresql": {
        "read": ("set transaction isolation level repeatable read",),
        "write": ("set transaction isolation level read committed",),
        # At a higher isolation level, the snapshot would be taken before the lock is granted.
        "exclusive_write": ("set transaction isolation level read committed", "select pg_advisory_xact_lock(20059)"),
    },
}
RETRY_INTERVAL_SECONDS = 0.1
WAIT_NOTICE_SECONDS = 5
SQLITE_PRIMARY_CODE_MASK = 0xFF


class Database:
    """A connection pool for the database at `url`.

    `lock_timeout_seconds` is the maximum time to retry `BEGIN` while the database is locked or unreachable.

    With `is_worker`, the server is known to exist, so even a failed first connection is retried. Commits then need
    not survive a power failure: a lost result loses its acknowledgement too, so the job runs again.
    """

    def __init__(self, url: URL, lock_timeout_seconds: float = 300, *, is_worker: bool = False) -> None:
        self.url = url
        self.lock_timeout_seconds = lock_timeout_seconds
        self.dialect = url.get_backend_name()
        self._is_server_known = is_worker
        self._pragmas = ("secure_delete = on", f"synchronous = {'normal' if is_worker else 'full'}")
        connect_args = _build_connect_args(url, is_worker)
        self.engine = create_engine(url, connect_args=connect_args, max_overflow=-1, hide_parameters=True)
        if self.dialect == "sqlite":
            event.listen(self.engine, "connect", self._set_pragmas)

    def read_transaction(self) -> AbstractContextManager[Connection]:
        """Open a consistent snapshot of the database. It blocks no writer."""
        return self._open_transaction("read")

    def write_transaction(self, *, exclusive: bool = True) -> AbstractContextManager[Connection]:
        """Open a transaction that commits if the block succeeds. `exclusive` ones are serialized across machines."""
        return self._open_transaction("exclusive_write" if exclusive else "write")

    def lock_checkpoints(self) -> AbstractContextManager[object]:
        """Prevent a commit, and the checkpoint that may follow it, from overlapping those of another process.

        SQLite runs a checkpoint after it has released the write lock. Before 3.51.3, a commit that resets the log at
        that moment can corrupt the database: the "WAL-reset bug" in sqlite.org/wal.html.
        """
        if self.dialect != "sqlite":
            return nullcontext()
        return lock_file(f"{self.url.database}-turn")

    def close(self) -> None:
        self.engine.dispose()

    def is_outage(self, error: BaseException) -> bool:
        """Return whether `error` means that the database is locked or restarting, so that a retry may succeed."""
        if not isinstance(error, DBAPIError):
            return False
        if self.dialect == "sqlite":
            return getattr(error.orig, "sqlite_errorcode", 0) & SQLITE_PRIMARY_CODE_MASK == SQLITE_BUSY
        is_unreachable = isinstance(error, OperationalError) and getattr(error.orig, "sqlstate", None) is None
        return self._is_server_known and (error.connection_invalidated or is_unreachable)

    def _set_pragmas(self, dbapi_connection: Any, _connection_record: object) -> None:
        for pragma in self._pragmas:
            dbapi_connection.execute(f"pragma {pragma}")

    @contextmanager
    def _open_transaction(self, kind: TransactionKind) -> Iterator[Connection]:
        with self._begin(kind) as connection, nullcontext() if kind == "read" else self.lock_checkpoints():
            yield connection
            connection.commit()

    def _begin(self, kind: TransactionKind) -> Connection:
        """Connect and begin a transaction, retrying an outage for up to `lock_timeout_seconds`."""
        start_time = time.monotonic()
        has_logged_wait = False
        while True:
            connection = None
            try:
                connection = self.engine.connect()
                for statement in BEGIN_STATEMENTS[self.dialect][kind]:
                    connection.exec_driver_sql(statement).close()
            except DBAPIError as error:
                if connection is not None:
                    connection.close()
                elapsed_seconds = time.monotonic() - start_time
                if not self.is_outage(error) or elapsed_seconds > self.lock_timeout_seconds:
                    raise
                if elapsed_seconds > WAIT_NOTICE_SECONDS and not has_logged_wait:
                    log.info("Waiting for the database, which is locked or restarting.")
                    has_logged_wait = True
                time.sleep(RETRY_INTERVAL_SECONDS)
            else:
                self._is_server_known = True
                return connection


def _build_connect_args(url: URL, is_worker: bool) -> dict[str, object]:
    if url.get_backend_name() != "postgresql":
        # SQLite's busy handler ignores signals, so its timeout is short and `Database._begin` retries.
        return {"timeout": 0.5, "isolation_level": None}
    connect_args: dict[str, object] = {"connect_timeout": 10, "keepalives_idle": 30}
    if is_worker and "options" not in url.query:
        # Without this, a machine that loses power inside a transaction holds its locks for hours.
        connect_args["options"] = "-c idle_in_transaction_session_timeout=120s"
    return connect_args
