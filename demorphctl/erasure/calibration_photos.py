"""Erase the bona fide photos that are stored for calibration: all of them, or those that may show given subjects."""

from collections.abc import Collection

from sqlalchemy import Connection, select

from demorphctl.calibration.bona_fide import delete_bona_fide_faces, read_bona_fide_faces
from demorphctl.db.schema import bona_fide
from demorphctl.erasure.face_matching import find_matching_faces
from demorphctl.erasure.journal import ErasureJournal
from demorphctl.erasure.orders import ErasureOrder, write_order
from demorphctl.erasure.transaction import open_erasure_transaction
from demorphctl.workspace.workspace import Workspace


def purge_bona_fide(workspace: Workspace, *, dry_run: bool = False) -> int:
    """Erase all bona fide photos and return their count. The calibration stays, since it holds only thresholds."""
    with workspace.lock("calibration"), open_erasure_transaction(workspace, dry_run=dry_run) as erasure:
        photo_ids = list(erasure.connection.scalars(select(bona_fide.c.id)))
        if photo_ids and not dry_run:
            erasure.begin(ErasureJournal(bona_fide=True))
            delete_bona_fide_faces(workspace, erasure.connection, photo_ids)
            write_order(workspace, erasure.connection, ErasureOrder(bona_fide=photo_ids))
    return len(photo_ids)


def find_photos_of_subjects(connection: Connection, subject_ids: Collection[str]) -> list[str]:
    """Return the ids of the bona fide photos that may show one of `subject_ids`.

    The photos have no subject id, so they are compared with the subjects' portraits. The threshold is the lower,
    non-mated one, because erasing an unrelated photo costs the calibration little.
    """
    return find_matching_faces(connection, subject_ids, read_bona_fide_faces(connection), "non_mated_threshold")
