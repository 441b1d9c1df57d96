"""`gallery audit`: enqueue the audit, run the workers, and return the anomalies."""

from demorphctl.errors import DemorphError
from demorphctl.gallery.quality.anomalies import GalleryAnomaly, enqueue_gallery_audit, read_active_anomalies
from demorphctl.integrity import audit_log
from demorphctl.progress import Progress, ignore_progress
from demorphctl.worker.pool import work
from demorphctl.workspace.workspace import Workspace


def audit_gallery(
    workspace: Workspace, *, wait: bool = True, progress: Progress = ignore_progress
) -> list[GalleryAnomaly]:
    """Audit the gallery and return its anomalies.

    Without `wait`, only enqueue the audit, and return the anomalies of the last completed one.
    """
    # The first pass may only complete an interrupted audit, which omits the portraits enrolled after its start.
    for _ in range(2):
        if not enqueue_gallery_audit(workspace) or not wait:
            break
        summary = work(workspace, progress=progress)
        if any(key.startswith("audit:") for key in (*summary.given_up, *summary.set_aside)):
            raise DemorphError("The audit did not finish: see above, then run it again.")
    audit_log.log_access_event(workspace, "exported", "flaws:all")
    with workspace.read_transaction() as connection:
        return read_active_anomalies(connection)
