"""Queued jobs that are not cases: the reverse search of decided cases (`cold`) and the gallery audit (`audit`).

A job processes a range of ids in order. With each result it enqueues a new job for the remainder of its range.
"""

from itertools import pairwise
from typing import Literal, NamedTuple, Self, cast

from sqlalchemy import Connection

from demorphctl.workspace.workspace import Workspace

MaintenanceJobKind = Literal["cold", "audit"]
MAINTENANCE_KEY_PREFIXES = ("cold:", "audit:")
MAINTENANCE_PRIORITY = -1
"""Lower than the priority of cases, so that maintenance never delays a submitted photo."""
_ID_RANGE_BOUNDARIES = ("", "2", "4", "6", "8", "a", "c", "e", "g")
"""Ids are hexadecimal hashes, so these boundaries give eight ranges of equal size for parallel workers."""


class MaintenanceJob(NamedTuple):
    kind: MaintenanceJobKind
    since_revision: int
    """Portraits that were enrolled after this gallery revision count as new."""
    until_revision: int
    """The latest gallery revision when the job was created."""
    after_id: str
    before_id: str
    """The exclusive bounds of the remaining ids: case ids for `cold`, and portrait ids for `audit`."""

    @property
    def key(self) -> str:
        """The key in the queue. It is a stored format."""
        return f"{self.kind}:{self.since_revision}:{self.until_revision}:{self.after_id}:{self.before_id}"

    @classmethod
    def from_key(cls, key: str) -> Self | None:
        """Parse `key`, or return None if it is a case id."""
        if not key.startswith(MAINTENANCE_KEY_PREFIXES):
            return None
        kind, since_revision, until_revision, after_id, before_id = key.split(":")
        return cls(cast(MaintenanceJobKind, kind), int(since_revision), int(until_revision), after_id, before_id)


def start_maintenance(
    workspace: Workspace, connection: Connection, kind: MaintenanceJobKind, since_revision: int, until_revision: int
) -> None:
    """Enqueue jobs of `kind` that together cover all ids."""
    jobs = (
        MaintenanceJob(kind, since_revision, until_revision, after_id, before_id)
        for after_id, before_id in pairwise(_ID_RANGE_BOUNDARIES)
    )
    enqueue_maintenance_jobs(workspace, connection, *jobs)


def enqueue_maintenance_jobs(workspace: Workspace, connection: Connection, *jobs: MaintenanceJob) -> None:
    """Enqueue `jobs` in the transaction of `connection`."""
    workspace.queue.enqueue(connection, (job.key for job in jobs), priority=MAINTENANCE_PRIORITY)


def has_pending_maintenance(workspace: Workspace, connection: Connection, kind: MaintenanceJobKind) -> bool:
    """Return whether a job of `kind` is waiting or running."""
    return any(key and key.startswith(f"{kind}:") for _, key in workspace.queue.iter_keys(connection))
