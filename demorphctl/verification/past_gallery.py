"""Rebuild the gallery that a verdict was searched against, from the audit log, the portraits and their history.

The normalization is fitted again, as it was on that day. No statistic of the gallery is ever stored: with the remaining
templates, it would reveal an erased one.
"""

from typing import IO, Any, NamedTuple

import numpy as np
from sqlalchemy import Connection, Row, Select, Table, func, select, union_all

from demorphctl.db.schema import audit, faces, flaws, history, portraits
from demorphctl.faces.face import AlignedFace
from demorphctl.gallery.portrait_templates import extract_template_bytes
from demorphctl.gallery.quality.anomalies import CONFIRMED, INVALIDATED, GalleryAnomaly
from demorphctl.gallery.snapshot import apply_confirmed_anomalies
from demorphctl.gallery.store import ROWS_PER_FETCH
from demorphctl.integrity.audit_log import filter_by_target_prefix
from demorphctl.integrity.record_digests import read_verified_rows
from demorphctl.integrity.record_specs import RECORD_SPECS
from demorphctl.search.gallery import Gallery
from demorphctl.search.templates import TEMPLATE_DTYPE, TemplateExtractor


class PastGallery(NamedTuple):
    gallery: Gallery
    erased_fraction: float
    """The fraction of that day's portraits that have been erased, and are missing from `gallery`."""
    is_exact: bool
    """Whether every template and confirmed anomaly is as it was, and the search uses no approximate index."""


def load_past_gallery(
    connection: Connection, entry_number: int, template_extractor: TemplateExtractor, spool_file: IO[bytes]
) -> PastGallery:
    """Return the gallery as it was at the audit entry `entry_number`.

    Its templates are written to `spool_file` and memory-mapped. Its faces are read through `connection`.
    """
    enrolled_ids = {_get_key(entry) for entry in connection.execute(_select_entries(portraits, entry_number))}
    layout = template_extractor.layout
    template_size = layout.template_dim * np.dtype(TEMPLATE_DTYPE).itemsize

    def load_face(portrait_id: str) -> AlignedFace:
        current_face = select(faces.c.face).where(faces.c.portrait == portrait_id)
        superseded_face = select(history.c.face).where(history.c.portrait == portrait_id, history.c.face.is_not(None))
        return AlignedFace.from_bytes(connection.scalar(current_face) or connection.scalars(superseded_face).all()[0])

    query = union_all(
        select(portraits.c.subject, portraits.c.id, portraits.c.template),
        select(history.c.subject, history.c.portrait, history.c.template).where(history.c.face.is_not(None)),
    ).order_by("subject", "id")
    has_original_templates = not _has_extracted_templates_since(connection, entry_number)
    subject_by_portrait: dict[str, str] = {}
    for subject_id, portrait_id, template in connection.execute(query.execution_options(yield_per=ROWS_PER_FETCH)):
        if portrait_id not in enrolled_ids or portrait_id in subject_by_portrait:
            continue
        subject_by_portrait[portrait_id] = subject_id
        if len(template or b"") == template_size:
            spool_file.write(template)
        else:  # It was superseded before format 3, or under another matcher.
            spool_file.write(extract_template_bytes(template_extractor, load_face(portrait_id)))
            has_original_templates = False
    spool_file.flush()

    portrait_ids = list(subject_by_portrait)
    shape = (len(portrait_ids), layout.template_dim)
    templates = np.memmap(spool_file, TEMPLATE_DTYPE, "r", shape=shape) if portrait_ids else np.zeros(shape)
    subject_ids = np.array(list(subject_by_portrait.values()), str)
    gallery = Gallery(subject_ids, np.asarray(templates), layout, lambda row: load_face(portrait_ids[row]))

    # An anomaly's row is deleted or overwritten when its portraits change, so it may no longer be available.
    confirmed_query = _select_entries(flaws, entry_number).where(audit.c.action == CONFIRMED)
    confirmed_ids = [_get_key(entry) for entry in connection.execute(confirmed_query)]
    anomaly_rows = read_verified_rows(connection, flaws, flaws.c.id.in_(confirmed_ids), flaws.c.status != INVALIDATED)
    apply_confirmed_anomalies(gallery, (GalleryAnomaly.from_row(row | {"status": CONFIRMED}) for row in anomaly_rows))

    erased_count = len(enrolled_ids) - len(portrait_ids)
    is_complete = erased_count == 0 and len(anomaly_rows) == len(confirmed_ids)
    is_exact = is_complete and has_original_templates and not gallery.is_large
    return PastGallery(gallery, erased_count / max(len(enrolled_ids), 1), is_exact)


def _select_entries(table: Table, entry_number: int) -> Select[Any]:
    """Select the latest entry before `entry_number` for each record of `table` that existed then."""
    latest_entries = (
        select(func.max(audit.c.entry))
        .where(filter_by_target_prefix(RECORD_SPECS[table].target_prefix), audit.c.entry < entry_number)
        .group_by(audit.c.target)
        .correlate(None)
    )
    return select(audit.c.target).where(audit.c.entry.in_(latest_entries), audit.c.digest.is_not(None))


def _get_key(entry: Row[Any]) -> str:
    return str(entry.target.partition(":")[2])


def _has_extracted_templates_since(connection: Connection, entry_number: int) -> bool:
    is_portrait = filter_by_target_prefix(RECORD_SPECS[portraits].target_prefix)
    query = select(audit.c.entry).where(is_portrait, audit.c.action == "embedded", audit.c.entry > entry_number)
    return connection.scalar(query.limit(1)) is not None
