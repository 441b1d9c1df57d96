"""Huey's SQL storages, extended with leases.

Huey deletes a task when it dequeues it, so the task is lost if its worker is killed. Here `reserve` only marks the
row, and `ack` deletes it. Every statement can join the caller's transaction, so that a record and its task, or a
result and its acknowledgement, are stored atomically.

The column `holder` stores the lease owner, `strikes` the number of failed attempts, and `last_strike` the kind of
the last failure.
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from huey.storage import PostgresStorage, SqliteStorage
from sqlalchemy import Connection, CursorResult, text

from demorph_jobs.database import Database

CURRENT_TIME_SQL = {
    "sqlite": "((julianday('now') - 2440587.5) * 86400)",
    "postgresql": "cast(extract(epoch from clock_timestamp()) as double precision)",
}
"""Unix time on the database's clock, because the clocks of several worker machines may differ."""

DEFERRED_OWNER = "set aside"
"""The stored lease owner of a deferred task, which no worker may reserve until that lease ends."""

_LEASE_COLUMNS = (
    "holder text",
    "token text",
    "last_strike text",
    "strikes integer not null default 0",
    "leased_until double precision not null default 0",
)
_TASK_PAGE_SIZE = 500


class Receipt(NamedTuple):
    """Identifies one lease of one task. Each new lease has a new `token`, which invalidates earlier receipts."""

    row_id: int
    token: str
    failed_attempt_count: int = 0
    last_failure: str | None = None


class Lease(NamedTuple):
    owner: str
    receipt: Receipt


class CursorAdapter:
    """The part of the DB-API cursor interface that Huey uses, on a SQLAlchemy connection."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def execute(self, statement: str, parameters: tuple[Any, ...] = ()) -> None:
        self.result = self.connection.exec_driver_sql(statement, parameters)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.result, name)


class LeaseStorage:
    """A mixin for a Huey SQL storage. Huey defines `name` and `ddl`, and the names of `db`, `reserve` and `ack`."""

    table: str
    row_lock_clause: str
    name: str
    ddl: list[str]

    def __init__(self, name: str, database: Database, lease_seconds: float) -> None:
        super().__init__(name, create_tables=False)  # type: ignore[call-arg]
        self.database = database
        self.lease_seconds = lease_seconds
        self.now_sql = CURRENT_TIME_SQL[database.dialect]
        self.thread_state = threading.local()

    def create_tables(self, connection: Connection) -> None:
        add_columns = [f"alter table {self.table} add column {column}" for column in _LEASE_COLUMNS]
        create_index = f"create index {self.table}_held on {self.table} (holder) where holder is not null"
        for statement in (*self.ddl, *add_columns, create_index):
            connection.exec_driver_sql(statement)

    @contextmanager
    def join_transaction(self, connection: Connection) -> Iterator[None]:
        """Run this thread's statements in the transaction of `connection`."""
        self.thread_state.connection = connection
        try:
            yield
        finally:
            self.thread_state.connection = None

    @contextmanager
    def db(self, commit: bool = False, close: bool = False) -> Iterator[CursorAdapter]:
        """Yield a cursor in the joined transaction, or else in a new one."""
        if connection := getattr(self.thread_state, "connection", None):
            yield CursorAdapter(connection)
        else:
            with self.database.write_transaction(exclusive=False) as connection:
                yield CursorAdapter(connection)

    def reserve(self) -> tuple[bytes, Receipt, None] | tuple[None, None, None]:
        """Lease the first task that has no unexpired lease to this thread's lease owner.

        Return its data, its receipt, and `None` for Huey's retry count, since the receipt counts the failed attempts.
        """
        token = secrets.token_hex(8)
        # Two statements, because RHEL 9's SQLite has no RETURNING. The write lock or the row lock makes them atomic.
        select_first = text(
            f"select data, id, strikes, last_strike from {self.table} where queue = :queue "
            f"and leased_until <= {self.now_sql} order by priority desc, id limit 1 {self.row_lock_clause}"
        )
        set_lease = text(
            f"update {self.table} set holder = :owner, token = :token, leased_until = {self.now_sql} + :seconds "
            "where id = :row_id"
        )
        with self.db() as cursor:
            row = cursor.connection.execute(select_first, {"queue": self.name}).one_or_none()
            if row is None:
                return None, None, None
            owner = self.thread_state.lease_owner
            cursor.connection.execute(
                set_lease, {"owner": owner, "token": token, "seconds": self.lease_seconds, "row_id": row.id}
            )
        return bytes(row.data), Receipt(row.id, token, row.strikes, row.last_strike), None

    def iter_tasks(self, connection: Connection) -> Iterator[Any]:
        """Yield the row id and data of each task, newest first. No cursor stays open, so the caller may write."""
        query = text(
            f"select id, data from {self.table} where queue = :queue and id < :before_id "
            f"order by id desc limit {_TASK_PAGE_SIZE}"
        )
        before_id = 2**62
        while page := connection.execute(query, {"queue": self.name, "before_id": before_id}).all():
            yield from page
            before_id = page[-1].id

    def delete(self, connection: Connection, row_id: int) -> None:
        connection.execute(text(f"delete from {self.table} where id = :row_id"), {"row_id": row_id})

    def ack(self, receipt: Receipt) -> bool:
        """Delete the task. Return `False` if the lease was lost, in which case the result must be discarded."""
        return self._execute_if_leased(f"delete from {self.table}", receipt)

    def touch(self, receipt: Receipt, timeout: float | None = None) -> bool:
        """Make the lease expire in `timeout` seconds, or by default in `lease_seconds`."""
        seconds = self.lease_seconds if timeout is None else timeout
        statement = f"update {self.table} set leased_until = {self.now_sql} + :seconds"
        return self._execute_if_leased(statement, receipt, seconds=seconds)

    def release(self, receipt: Receipt, *, failure: str | None = None, to_back: bool = False) -> bool:
        """End the lease now. A `failure` counts as a failed attempt, and `to_back` lowers the task's priority."""
        statement = (
            f"update {self.table} set holder = null, token = null, leased_until = 0, "
            "priority = priority - :priority_decrement, strikes = strikes + :failure_count, "
            "last_strike = coalesce(:failure, last_strike)"
        )
        return self._execute_if_leased(
            statement,
            receipt,
            priority_decrement=1 if to_back else 0,
            failure_count=0 if failure is None else 1,
            failure=failure,
        )

    def defer_task(self, receipt: Receipt, seconds: float) -> bool:
        """Make the task unavailable to all workers for `seconds`."""
        statement = f"update {self.table} set holder = :owner, leased_until = {self.now_sql} + :seconds"
        return self._execute_if_leased(statement, receipt, owner=DEFERRED_OWNER, seconds=seconds)

    def reset_failed_attempts(self, receipt: Receipt | None = None) -> None:
        """Reset the failed attempts of the task of `receipt`, or by default of all tasks."""
        condition = "strikes > 0" if receipt is None else f"id = {receipt.row_id:d}"
        with self.db() as cursor:
            cursor.execute(f"update {self.table} set strikes = 0, last_strike = null where {condition}")

    def list_leases(self) -> list[Lease]:
        rows = self._read_rows(f"select holder, id, token from {self.table} where holder is not null")
        return [Lease(owner, Receipt(row_id, token)) for owner, row_id, token in rows]

    def count_unfinished(self, limit: int) -> int:
        """Count the queued and running tasks, up to `limit`. Deferred tasks are not counted."""
        unfinished_tasks = (
            f"select 1 from {self.table} where holder is null or holder != :deferred_owner "
            f"or leased_until <= {self.now_sql} limit {limit:d}"
        )
        rows = self._read_rows(f"select count(*) from ({unfinished_tasks}) as tasks", deferred_owner=DEFERRED_OWNER)
        return int(rows[0][0])

    def _read_rows(self, query: str, **parameters: object) -> list[Any]:
        with self.database.read_transaction() as connection:
            return list(connection.execute(text(query), parameters))

    def _execute_if_leased(self, statement: str, receipt: Receipt, **parameters: object) -> bool:
        """Apply `statement` to the task of `receipt`, and return whether that receipt was still valid."""
        with self.db() as cursor:
            result: CursorResult[Any] = cursor.connection.execute(
                text(f"{statement} where id = :row_id and token = :token"),
                {"row_id": receipt.row_id, "token": receipt.token, **parameters},
            )
            return result.rowcount == 1


class LeasedSqliteStorage(LeaseStorage, SqliteStorage):  # type: ignore[misc]
    table = "task"
    row_lock_clause = ""


class LeasedPostgresStorage(LeaseStorage, PostgresStorage):  # type: ignore[misc]
    table = "huey_task"
    row_lock_clause = "for update skip locked"


STORAGE_CLASSES = {"sqlite": LeasedSqliteStorage, "postgresql": LeasedPostgresStorage}
