"""One step of the gallery audit: a page of portraits that a worker checks and then stores in one transaction."""

from dataclasses import dataclass
from typing import Protocol, Self

from sqlalchemy import Connection, select

from demorphctl.db.schema import portraits
from demorphctl.decision.policy import DecisionPolicy
from demorphctl.gallery.quality.anomalies import (
    GalleryAnomaly,
    activate_pending_anomalies,
    build_audit_condition,
    replace_anomalies,
)
from demorphctl.gallery.quality.checker import GalleryQualityChecker
from demorphctl.integrity.audit_log import append_audit_entries
from demorphctl.search.fusion import ScoreFusion
from demorphctl.search.gallery import Gallery
from demorphctl.workspace.maintenance_jobs import MaintenanceJob, has_pending_maintenance
from demorphctl.workspace.state import update_state
from demorphctl.workspace.workspace import Workspace

_PAGE_SIZE = 200


class CalibratedGallery(Protocol):
    """The part of a worker's `SearchContext` that the audit uses. That class belongs to a higher layer."""

    @property
    def gallery(self) -> Gallery: ...

    @property
    def score_fusion(self) -> ScoreFusion: ...

    @property
    def policy(self) -> DecisionPolicy: ...


@dataclass
class GalleryAuditStep:
    """The anomalies of the subjects in one page of portraits."""

    workspace: Workspace
    job: MaintenanceJob
    subject_ids: set[str]
    anomalies: list[GalleryAnomaly]
    resume_after_id: str | None
    """The portrait id after which the next step starts, or `None` if the job's id range is finished."""

    @classmethod
    def run(cls, workspace: Workspace, context: CalibratedGallery, job: MaintenanceJob) -> Self:
        """Check the subjects of the next page of portraits in the id range of `job`. Nothing is written."""
        query = (
            select(portraits.c.id, portraits.c.subject)
            .where(build_audit_condition(job.since_revision))
            .where(portraits.c.id > job.after_id, portraits.c.id < job.before_id)
            .order_by(portraits.c.id)
            .limit(_PAGE_SIZE)
        )
        with workspace.read_transaction() as connection:
            rows = connection.execute(query).all()

        gallery = context.gallery
        checker = GalleryQualityChecker(gallery, context.score_fusion, context.policy)
        subject_indices = set()
        for subject_id in {row.subject for row in rows}:
            subject_index = gallery.get_subject_index(subject_id)
            if subject_index is not None:
                subject_indices.add(subject_index)
                # A new portrait can also reveal an anomaly of a subject that was audited earlier.
                subject_indices.update(checker.find_shared_faces(subject_index))
        return cls(
            workspace=workspace,
            job=job,
            subject_ids={gallery.get_subject_id(index) for index in subject_indices},
            anomalies=[anomaly for index in sorted(subject_indices) for anomaly in checker.find_anomalies(index)],
            resume_after_id=rows[-1].id if len(rows) == _PAGE_SIZE else None,
        )

    def store(self, connection: Connection) -> None:
        """Store the anomalies. If this is the audit's last step, activate them all and record its completion."""
        replace_anomalies(self.workspace, connection, self.subject_ids, self.anomalies)
        if self.resume_after_id is None and not has_pending_maintenance(self.workspace, connection, "audit"):
            activate_pending_anomalies(self.workspace, connection)
            update_state(self.workspace, connection, audited=self.job.until_revision)
            append_audit_entries(self.workspace, connection, "audited", [("gallery", None)])
