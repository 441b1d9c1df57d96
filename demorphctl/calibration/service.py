"""Calibrate a workspace's gallery, and store the result."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from demorphctl.calibration.bona_fide import detect_bona_fide_faces, read_bona_fide_faces, store_bona_fide_faces
from demorphctl.calibration.procedure import CalibrationSettings, calibrate_gallery
from demorphctl.calibration.store import (
    DEFAULT_FALSE_ALERT_RATE,
    DEFAULT_FALSE_LEAD_RATE,
    Calibration,
    read_calibration,
    store_calibration,
)
from demorphctl.errors import InputError
from demorphctl.faces.face import AlignedFace
from demorphctl.gallery.snapshot import GalleryLoader
from demorphctl.gallery.store import count_subjects
from demorphctl.progress import Progress, ignore_progress
from demorphctl.search.identification import Probe
from demorphctl.search.templates import TemplateExtractor
from demorphctl.workspace.workspace import Workspace

log = logging.getLogger(__name__)


def calibrate_workspace(
    workspace: Workspace,
    false_lead_rate: float | None = None,
    *,
    false_alert_rate: float | None = None,
    bona_fide: Path | None = None,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Calibration:
    """Calibrate the workspace's gallery and store the result. A result that is not `usable` is not stored.

    Each rate defaults to that of the previous calibration, but the setting `false_alert_rate` takes precedence.
    `bona_fide` is a directory of real bona fide photos on which to check the rates; their faces are stored and reused
    by later calibrations.
    """
    configured_rate = workspace.settings.false_alert_rate
    if None not in (false_alert_rate, configured_rate) and false_alert_rate != configured_rate:
        raise InputError(
            f"The false-alert rate {false_alert_rate} differs from the setting false_alert_rate={configured_rate}, "
            "to which the next worker would return: change or remove the setting."
        )
    with workspace.read_transaction() as connection:
        if not count_subjects(connection):
            raise InputError("The gallery is empty: run `demorphctl gallery add` first.")
    loader = GalleryLoader(workspace, progress=progress)
    new_faces = {}
    if bona_fide:
        new_faces = detect_bona_fide_faces(bona_fide, loader.models, workspace.settings.job_count, progress)
    with workspace.lock("calibration"):
        return calibrate_loaded_gallery(
            loader, false_lead_rate, false_alert_rate, seed, new_faces, is_user_request=True
        )


def calibrate_loaded_gallery(
    loader: GalleryLoader,
    false_lead_rate: float | None = None,
    false_alert_rate: float | None = None,
    seed: int = 0,
    new_faces: Mapping[str, bytes] | None = None,
    *,
    is_user_request: bool,
) -> Calibration:
    """Calibrate the current gallery of `loader`, and store the result together with the bona fide `new_faces`.

    The caller must hold the calibration lock. If a portrait is removed in the meantime, calibration restarts.
    If `is_user_request` is true, an unusable result is returned and not stored.
    """
    workspace = loader.workspace
    new_faces = new_faces or {}
    calibration = None
    while calibration is None:
        loaded = loader.load()
        with workspace.read_transaction() as connection:
            previous = read_calibration(connection, loaded.state)
            bona_fide_faces = read_bona_fide_faces(connection) | dict(new_faces)
        if false_lead_rate is None:
            false_lead_rate = previous.false_lead_rate if previous else DEFAULT_FALSE_LEAD_RATE
        if false_alert_rate is None:
            previous_alert_rate = previous.false_alert_rate if previous else None
            false_alert_rate = workspace.settings.false_alert_rate or previous_alert_rate or DEFAULT_FALSE_ALERT_RATE
        thread_count = workspace.settings.job_count
        settings = CalibrationSettings(false_lead_rate, false_alert_rate, seed, thread_count, loader.progress)
        models = loaded.models
        probes = _iter_probes(bona_fide_faces, models.template_extractor)
        with loader.ignore_stale_gallery_errors(loaded.state):
            calibration = calibrate_gallery(
                loaded.gallery, models.template_extractor, models.score_fusion, models.hashes, settings, probes
            )

    if is_user_request and not calibration.usable:
        return calibration
    if previous and previous.is_checked_on_real_photos and not calibration.is_checked_on_real_photos:
        log.warning("The rate is no longer checked on real photos: run `demorphctl calibrate --bona-fide DIR`.")
    with workspace.write_transaction() as connection:
        store_bona_fide_faces(workspace, connection, new_faces)
        store_calibration(workspace, connection, calibration)
    return calibration


def _iter_probes(serialized_faces: Mapping[str, bytes], template_extractor: TemplateExtractor) -> Iterator[Probe]:
    """Yield a probe for each of `serialized_faces`, in order of id."""
    for face_id in sorted(serialized_faces):
        face = AlignedFace.from_bytes(serialized_faces[face_id])
        yield Probe(face, template_extractor.extract_template(face))
