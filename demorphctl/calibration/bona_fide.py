"""Real bona fide photos supplied for calibration. Each is stored as its aligned face until it is erased."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, bindparam, select

from demorphctl.db.ids import derive_id, hash_bytes
from demorphctl.db.schema import bona_fide
from demorphctl.errors import InputError, UnusablePhotoError
from demorphctl.inputs.file_listing import ListedFile, escape_filename, find_files
from demorphctl.integrity.record_digests import log_deletions, log_records
from demorphctl.progress import Progress
from demorphctl.threads import map_in_parallel
from demorphctl.workspace.workspace import Workspace

if TYPE_CHECKING:
    from demorphctl.search.model_set import ModelSet

log = logging.getLogger(__name__)


def detect_bona_fide_faces(
    photo_directory: Path, models: ModelSet, thread_count: int, progress: Progress
) -> dict[str, bytes]:
    """Return the serialized aligned face of each usable photo in `photo_directory`, by face id.

    The id is derived from the face's bytes, so a photo that is supplied twice counts once.
    """
    from demorphctl.inputs.decoding import read_image

    def detect_face(file: ListedFile) -> bytes | None:
        try:
            return models.detector.detect_single_face(read_image(file.path)).face.to_bytes()
        except UnusablePhotoError as error:
            log.warning("%s was skipped (%s): %s", file.name, error.reason, error)
            return None

    files = find_files([photo_directory]).files
    faces = map_in_parallel(detect_face, files, thread_count, progress, "Reading bona fide photos")
    if not any(faces):
        raise InputError(
            f"{escape_filename(photo_directory)} contains no usable photo: give a directory of bona fide photos."
        )
    return {derive_id(hash_bytes(face)): face for face in faces if face}


def read_bona_fide_faces(connection: Connection) -> dict[str, bytes]:
    """Return the stored serialized faces, by face id."""
    return {row.id: row.face for row in connection.execute(select(bona_fide))}


def store_bona_fide_faces(workspace: Workspace, connection: Connection, faces: Mapping[str, bytes]) -> None:
    """Store those of `faces` whose id is not stored yet."""
    stored_ids = set(connection.scalars(select(bona_fide.c.id)))
    rows = [{"id": face_id, "face": faces[face_id]} for face_id in sorted(faces.keys() - stored_ids)]
    if rows:
        connection.execute(bona_fide.insert(), rows)
        log_records(workspace, connection, "kept", bona_fide, rows)


def delete_bona_fide_faces(workspace: Workspace, connection: Connection, face_ids: Iterable[str]) -> None:
    """Delete the faces with `face_ids`, and log each deletion."""
    keys = [{"id": face_id} for face_id in face_ids]
    if keys:
        connection.execute(bona_fide.delete().where(bona_fide.c.id == bindparam("id")), keys)
        log_deletions(workspace, connection, "purged", bona_fide, keys)
