"""Renews the leases of a worker pool, and releases those of pools that have died on this machine."""

import threading
import time
from contextlib import suppress

from sqlalchemy.exc import DBAPIError

from demorph_jobs import registry
from demorph_jobs.config import WorkerConfig
from demorph_jobs.queue import JobQueue


class Heartbeat(threading.Thread):
    """Runs in the supervisor, because a worker that is busy in native code could not renew its own leases."""

    def __init__(self, queue: JobQueue, config: WorkerConfig, pool_name: str, worker_count: int) -> None:
        super().__init__(daemon=True)
        self.queue = queue
        self.config = config
        self.pool_name = pool_name
        self.worker_count = worker_count
        self.interval_seconds = min(1.0, config.lease_seconds / 4)
        self.stop_event = threading.Event()
        self.renew_leases()

    @property
    def is_database_available(self) -> bool:
        return time.monotonic() - self.last_renewal_time < 3 * self.interval_seconds

    def run(self) -> None:
        while not self.stop_event.wait(self.interval_seconds):
            with suppress(DBAPIError):  # The workers get the same error, and report it.
                self.renew_leases()

    def renew_leases(self) -> None:
        storage = self.queue.storage
        # Every pool locks the rows in the same order, which prevents a deadlock.
        leases = sorted(storage.list_leases(), key=lambda lease: lease.receipt.row_id)
        with self.queue.database.write_transaction(exclusive=False) as connection, storage.join_transaction(connection):
            registry.register_pool(
                connection, self.pool_name, self.worker_count, self.config.pool_note, self.config.lease_seconds
            )
            for lease in leases:
                if lease.owner.startswith(f"{self.pool_name}/"):
                    storage.touch(lease.receipt)
                elif registry.is_dead_local_pool(lease.owner):
                    storage.release(lease.receipt)
        self.last_renewal_time = time.monotonic()
