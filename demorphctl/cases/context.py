"""The models, gallery and calibration that stay in memory between cases, and the detection of stale results."""

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

from sqlalchemy import Connection

from demorphctl.calibration.service import calibrate_loaded_gallery
from demorphctl.calibration.store import Calibration, read_calibration
from demorphctl.cases.pipeline import AnalysisContext, extract_probes
from demorphctl.cases.verdict import Verdict
from demorphctl.decision.policy import DecisionPolicy
from demorphctl.errors import FAILURE_REASONS, Reason
from demorphctl.gallery.snapshot import GalleryLoader, LoadedGallery
from demorphctl.progress import Progress, ignore_progress
from demorphctl.search.fusion import ScoreFusion
from demorphctl.search.model_set import ModelSet
from demorphctl.workspace.state import WorkspaceState, read_state
from demorphctl.workspace.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchContext(LoadedGallery):
    """The models, gallery and calibration of one workspace state."""

    calibration: Calibration | None

    @property
    def needs_calibration(self) -> bool:
        subject_count = len(self.gallery)
        if subject_count == 0:
            return False
        return self.calibration is None or not self.calibration.is_valid_for(self.models.hashes, subject_count)

    @property
    def inconclusive_reason(self) -> tuple[Reason, str] | None:
        """The reason code and message if no lead can be raised in this context, otherwise `None`."""
        if len(self.gallery) == 0:
            return Reason.NO_GALLERY, "The gallery is empty: enrol portraits with `gallery add`."
        if self.calibration is None or self.calibration.models != self.models.hashes:
            return Reason.NO_CALIBRATION, "There is no calibration for these models: run `calibrate`."
        if not self.calibration.usable:
            return Reason.GALLERY_TOO_SMALL, self.calibration.unusable_reason
        return None

    @cached_property
    def score_fusion(self) -> ScoreFusion:
        """The bundled score fusion, with the weights and similarity thresholds of the calibration if it applies."""
        if self.calibration is None or self.inconclusive_reason:
            return self.models.score_fusion
        return self.calibration.build_fusion(self.models.score_fusion)

    @cached_property
    def policy(self) -> DecisionPolicy:
        similarity_thresholds = self.score_fusion.similarity_thresholds
        if self.calibration is None or self.inconclusive_reason:
            return DecisionPolicy(similarity_thresholds)
        return self.calibration.build_policy(similarity_thresholds, len(self.gallery))

    @property
    def analysis_context(self) -> AnalysisContext:
        return AnalysisContext(
            extract_probes=partial(extract_probes, self.models.detector, self.models.template_extractor),
            gallery=self.gallery,
            score_fusion=self.score_fusion,
            policy=self.policy,
        )

    def can_reproduce(self, verdict: Verdict) -> bool:
        return is_repeatable(verdict, self.state, self.models)


def is_repeatable(verdict: Verdict, state: WorkspaceState, models: ModelSet) -> bool:
    """Return whether examining the case again with `state` and `models` must give the same `verdict`."""
    return (
        verdict.gallery.revision == state.gallery_revision
        and verdict.gallery.calibration == state.calibration
        and verdict.models == models.hashes
        and verdict.provider == models.provider
        and verdict.reason not in FAILURE_REASONS
    )


class ContextCache:
    """Holds the current `SearchContext`, and reloads it when the workspace changes. Thread-safe."""

    def __init__(self, workspace: Workspace, gpu: int = 0, progress: Progress = ignore_progress) -> None:
        self._workspace = workspace
        self._loader = GalleryLoader(workspace, gpu, progress)
        self._lock = threading.RLock()
        self._context: SearchContext | None = None
        self._prepared_context: SearchContext | None = None
        self._pending_alert_rate = workspace.settings.false_alert_rate
        """The setting, until it has been applied once. Two machines whose settings differ must not take turns."""

    def get_context(self) -> SearchContext:
        """Return the context for the current workspace state, which may lack a calibration and an index."""
        with self._lock:
            if (
                self._context is None
                or self._context.state != self._loader.read_state()
                or self._loader.is_snapshot_modified
            ):
                # Release the old gallery before loading, so that only one is in memory.
                self._context = None
                self._prepared_context = None
                loaded = self._loader.load()
                with self._workspace.read_transaction() as connection:
                    calibration = read_calibration(connection, loaded.state)
                self._context = SearchContext(loaded.state, loaded.models, loaded.gallery, calibration)
            return self._context

    def get_prepared_context(self) -> SearchContext:
        """Return the current context, calibrated and indexed, so that neither counts against a case's timeout.

        One process prepares the context while the others wait.
        """
        with self._lock:
            while (context := self.get_context()) is not self._prepared_context:
                is_slow = self._needs_calibration(context) or context.gallery.is_large
                with self._workspace.lock("calibration") if is_slow else nullcontext():
                    if self.get_context() is context:
                        self._prepare(context)
            return context

    def compute_and_store[Record, Output, Stored](
        self,
        read: Callable[[Connection], Record],
        compute: Callable[[SearchContext, Record], Output],
        store: Callable[[Connection, Record, Output], Stored],
        *,
        prepare_context: bool = True,
    ) -> Stored:
        """Call `read`, then `compute` outside any transaction, then `store` in a write transaction; return its result.

        Start again if the context or the record that `read` returns has changed in the meantime, so that no stored
        result names an erased subject. An error from `compute` is then discarded too, because an erasure deletes
        files that a running computation may need.
        """
        while True:
            context = self.get_prepared_context() if prepare_context else self.get_context()
            with self._workspace.read_transaction() as connection:
                record = read(connection)
            try:
                output = compute(context, record)
            except Exception:
                with self._workspace.read_transaction() as connection:
                    has_record_changed = read(connection) != record
                if has_record_changed or self.get_context() is not context:
                    continue
                raise
            with self._workspace.write_transaction() as connection:
                if self._is_current(connection, context) and read(connection) == record:
                    return store(connection, record, output)

    def _is_current(self, connection: Connection, context: SearchContext) -> bool:
        return (
            context is self._context
            and read_state(connection) == context.state
            and not self._loader.is_snapshot_modified
        )

    def _prepare(self, context: SearchContext) -> None:
        if self._needs_calibration(context):
            log.info("Calibrating for %d subjects; this is done once, and may take minutes.", len(context.gallery))
            calibrate_loaded_gallery(self._loader, is_user_request=False)
            return  # The new calibration changes the state, so the caller loads another context.
        with self._loader.ignore_stale_gallery_errors(context.state):
            context.gallery.index  # noqa: B018 - the property builds the index on first access
            self._prepared_context = context
            self._pending_alert_rate = None

    def _needs_calibration(self, context: SearchContext) -> bool:
        calibration = context.calibration
        if context.needs_calibration:
            return True
        if calibration is None or not calibration.usable or not len(context.gallery):
            return False
        return self._pending_alert_rate not in (None, calibration.false_alert_rate)
