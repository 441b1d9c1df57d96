"""Portraits and metadata that a correction has superseded.

They are no longer searched. They are archived so that an old verdict can still show the data that it was based on.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, null, select, union_all

from demorphctl.db.ids import derive_id, format_timestamp
from demorphctl.db.schema import history, portraits
from demorphctl.errors import InputError
from demorphctl.files import hash_file
from demorphctl.gallery.store import ROWS_PER_FETCH, Portrait, delete_portraits, read_verified_portraits
from demorphctl.integrity.audit_log import log_access_event
from demorphctl.integrity.record_digests import log_records, upsert_rows
from demorphctl.workspace.workspace import Workspace


class PortraitRecord(NamedTuple):
    """A row of `gallery list --portraits`. The field names are its column names."""

    subject: str
    portrait: str
    sha256: str
    enrolled_at: str
    replaced_at: str | None
    details: dict[str, str]


def supersede_portraits(workspace: Workspace, connection: Connection, portrait_ids: Sequence[str]) -> None:
    """Move the portraits with `portrait_ids` from the gallery to the history."""
    archive_rows(workspace, connection, map(_to_history_row, read_verified_portraits(connection, portrait_ids)))
    delete_portraits(workspace, connection, portrait_ids)


def correct_metadata(workspace: Workspace, connection: Connection, metadata_by_id: Mapping[str, str | None]) -> None:
    """Replace the metadata of the portraits in `metadata_by_id`, and archive the old values.

    The gallery revision does not change, because metadata does not affect the search.
    """
    old_portraits = read_verified_portraits(connection, list(metadata_by_id))
    history_rows = [
        _to_history_row(portrait) | {"face": None, "picture": None, "template": None}
        for portrait in old_portraits
        if portrait.details
    ]
    archive_rows(workspace, connection, history_rows)
    corrected_portraits = [portrait._replace(details=metadata_by_id[portrait.id]) for portrait in old_portraits]
    for portrait in corrected_portraits:
        connection.execute(portraits.update().where(portraits.c.id == portrait.id).values(details=portrait.details))
    log_records(workspace, connection, "corrected", portraits, corrected_portraits)


def archive_rows(workspace: Workspace, connection: Connection, rows: Iterable[Mapping[str, object]]) -> None:
    """Insert `rows` into the history. Each row's `id` must be the id of the portrait or case that it describes."""
    replaced_at = format_timestamp()
    history_rows = ({**row, "id": derive_id(str(row["id"]), replaced_at), "replaced_at": replaced_at} for row in rows)
    upsert_rows(workspace, connection, "corrected", history, history_rows)


def list_portraits(workspace: Workspace, *, replaced: bool = False) -> Iterator[PortraitRecord]:
    """Log an export, and stream the portraits by subject id. If `replaced` is true, include the superseded rows."""
    log_access_event(workspace, "exported", "portraits:all")
    return _iter_portraits(workspace, replaced)


def _iter_portraits(workspace: Workspace, replaced: bool) -> Iterator[PortraitRecord]:
    queries = [
        select(
            portraits.c.subject,
            portraits.c.id.label("portrait"),
            portraits.c.sha256,
            portraits.c.enrolled_at,
            null().label("replaced_at"),
            portraits.c.details,
        )
    ]
    if replaced:
        # History rows without a subject belong to cases.
        queries.append(select(*history.c[PortraitRecord._fields]).where(history.c.subject.is_not(None)))
    query = union_all(*queries).order_by("subject", "enrolled_at").execution_options(yield_per=ROWS_PER_FETCH)
    with workspace.read_transaction() as connection:
        for row in connection.execute(query):
            yield PortraitRecord(**row._asdict() | {"details": json.loads(row.details or "{}")})


def resolve_portrait_ids(workspace: Workspace, ids_or_paths: Iterable[str]) -> list[str]:
    """Return a portrait id for each of `ids_or_paths`. A path must name a file that is enrolled exactly once."""
    portrait_ids = []
    with workspace.read_transaction() as connection:
        for id_or_path in ids_or_paths:
            path = Path(id_or_path)
            if not path.is_file():
                portrait_ids.append(id_or_path)
                continue
            matches = connection.scalars(select(portraits.c.id).where(portraits.c.sha256 == hash_file(path))).all()
            if len(matches) != 1:
                raise InputError(
                    f"{id_or_path} is enrolled {len(matches)} times: give an id from `gallery list --portraits`."
                )
            portrait_ids.append(matches[0])
    return portrait_ids


def _to_history_row(portrait: Portrait) -> dict[str, object]:
    return portrait._asdict() | {"portrait": portrait.id}
