"""The table of running worker pools. A pool is one supervisor with its worker processes."""

import socket
from typing import NamedTuple

import psutil
from sqlalchemy import Column, ColumnElement, Connection, Double, Integer, MetaData, Table, Text, literal_column, select

from demorph_jobs.storage import CURRENT_TIME_SQL

worker_pools = Table(
    "crews",
    MetaData(),
    Column("name", Text, primary_key=True),
    Column("workers", Integer, nullable=False),
    Column("note", Text, nullable=False),
    Column("alive_until", Double, nullable=False),
)


class WorkerPool(NamedTuple):
    host: str
    pid: int
    workers: int
    note: str


def get_pool_name(process: psutil.Process | None = None) -> str:
    """Return `HOST:PID:START_TIME` for `process`. A process id is reused, but not within the same second."""
    process = process or psutil.Process()
    return f"{socket.gethostname()}:{process.pid}:{process.create_time():.0f}"


def is_dead_local_pool(lease_owner: str) -> bool:
    """Return whether `lease_owner` belongs to a pool on this host whose supervisor has exited.

    The death of a pool on another host is detected only when its leases expire.
    """
    pool_name = lease_owner.partition("/")[0]
    host, *process_fields = pool_name.rsplit(":", 2)
    if host != socket.gethostname():
        return False
    try:
        process = psutil.Process(int(process_fields[0]))
        return process.status() == psutil.STATUS_ZOMBIE or get_pool_name(process) != pool_name
    except psutil.NoSuchProcess:
        return True


def register_pool(connection: Connection, name: str, worker_count: int, note: str, lease_seconds: float) -> None:
    """Record that pool `name` is alive for the next `lease_seconds`, and delete the expired records."""
    now = _build_current_time(connection)
    connection.execute(worker_pools.delete().where((worker_pools.c.name == name) | (worker_pools.c.alive_until < now)))
    connection.execute(
        worker_pools.insert().values(name=name, workers=worker_count, note=note, alive_until=now + lease_seconds)
    )


def remove_pool(connection: Connection, name: str) -> None:
    connection.execute(worker_pools.delete().where(worker_pools.c.name == name))


def list_live_pools(connection: Connection) -> list[WorkerPool]:
    query = select(worker_pools).where(worker_pools.c.alive_until >= _build_current_time(connection))
    pools = []
    for row in connection.execute(query):
        if not is_dead_local_pool(row.name):
            host, pid, _start_time = row.name.rsplit(":", 2)
            pools.append(WorkerPool(host, int(pid), row.workers, row.note))
    return pools


def _build_current_time(connection: Connection) -> ColumnElement[float]:
    return literal_column(CURRENT_TIME_SQL[connection.dialect.name], Double)
