"""Select the portraits of a subject to display with a verdict, and note gallery changes made since that verdict."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from demorphctl.db.schema import history, portraits
from demorphctl.faces.display_images import render_display_image_from_crop
from demorphctl.faces.face import AlignedFace
from demorphctl.gallery.store import PORTRAITS_QUERY
from demorphctl.workspace import legacy

SUPERSEDED_REMARK = (
    "This is the portrait that was scored. The gallery has been corrected since, and no longer holds it."
)
NOT_SCORED_REMARK = "Not the portrait that was scored: it was enrolled after this verdict."


class SelectedPortrait(NamedTuple):
    id: str
    sha256: str
    """The hash of the enrolled file."""
    face: bytes
    """A serialized `AlignedFace`."""
    display_image: bytes | None
    remark: str

    def get_display_image(self) -> bytes:
        """Return the stored display image as JPEG, or render one from the aligned crop if none is stored."""
        return self.display_image or render_display_image_from_crop(AlignedFace.from_bytes(self.face).pixels)


def select_portraits(
    connection: Connection, subject_id: str, scored_portrait_ids: Sequence[str], decided_at: datetime | None
) -> list[SelectedPortrait]:
    """Return the portraits of `subject_id` that were scored, superseded or not, followed by those enrolled later.

    A verdict from release 0.1.0 has no `scored_portrait_ids`; pass its `decided_at` instead. With neither argument,
    return the current portraits.
    """
    was_scored: ColumnElement[bool] = history.c.portrait.in_(scored_portrait_ids)
    if decided_at:
        was_scored |= legacy.build_history_condition(decided_at)
    superseded_query = select(history).where(history.c.subject == subject_id, history.c.face.is_not(None), was_scored)
    portraits_by_id = {
        row.portrait: SelectedPortrait(row.portrait, row.sha256, row.face, row.picture, SUPERSEDED_REMARK)
        for row in connection.execute(superseded_query)
    }

    current_query = PORTRAITS_QUERY.where(portraits.c.subject == subject_id).order_by(portraits.c.id)
    for row in connection.execute(current_query):
        if decided_at:
            is_enrolled_later = legacy.is_enrolled_after(row.enrolled_at, decided_at)
        else:
            is_enrolled_later = bool(scored_portrait_ids) and row.id not in scored_portrait_ids
        remark = NOT_SCORED_REMARK if is_enrolled_later else ""
        portraits_by_id[row.id] = SelectedPortrait(row.id, row.sha256, row.face, row.picture, remark)
    return sorted(portraits_by_id.values(), key=lambda portrait: portrait.remark == NOT_SCORED_REMARK)
