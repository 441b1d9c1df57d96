"""Match a file given to `gallery add` with its record from an earlier run, also after a move, rename or new id."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple, Self

from sqlalchemy import Column, Connection, Row, Select, select

from demorphctl.db.ids import derive_id, parse_stat_signature
from demorphctl.db.schema import gallery_files, portraits
from demorphctl.files import hash_file
from demorphctl.gallery.sources import PortraitSource
from demorphctl.workspace.workspace import Workspace

_MAX_QUERY_PARAMETERS = 5000
"""Well below the limits of SQLite and PostgreSQL."""


class KnownFile(NamedTuple):
    """A row of `gallery_files`. The fields have the names of its columns."""

    source: str
    """`PortraitSource.key`."""
    stamp: str
    """The file's stat signature."""
    portrait: str | None
    """The portrait id, or `None` if the file has never been usable."""
    root: str | None
    """The hash of `PortraitSource.root_directory`."""
    name: str | None
    """The hash of `PortraitSource.relative_name`."""
    stated: bool | None
    """Whether the subject id came from a table."""

    @classmethod
    def from_source(cls, source: PortraitSource, stat_signature: str, portrait_id: str | None) -> Self:
        return cls(
            source=source.key,
            stamp=stat_signature,
            portrait=portrait_id,
            root=_hash_root(source),
            name=_hash_name(source),
            stated=source.subject_from == "table",
        )

    @classmethod
    def from_row(cls, row: Row[Any]) -> Self:
        return cls._make(getattr(row, field_name) for field_name in cls._fields)


class EnrolledPortrait(NamedTuple):
    """The columns of `portraits` that enrolment compares."""

    subject: str
    sha256: str
    metadata: str | None

    @classmethod
    def from_row(cls, row: Row[Any]) -> Self:
        return cls(row.subject, row.sha256, row.details)


_PORTRAIT_COLUMNS = (portraits.c.subject, portraits.c.sha256, portraits.c.details)
_PORTRAITS_QUERY = select(portraits.c.id, *_PORTRAIT_COLUMNS)
_ENROLLED_FILES_QUERY = select(gallery_files, *_PORTRAIT_COLUMNS).join(
    portraits, portraits.c.id == gallery_files.c.portrait
)


class KnownFiles:
    """The records of `sources` and of their subjects at the start of a run. Other records are loaded on demand.

    Paths are stored only as hashes, so a move can be detected only from the files' contents.
    """

    def __init__(self, workspace: Workspace, sources: Sequence[PortraitSource]) -> None:
        self._workspace = workspace
        self.listed_keys = {source.key for source in sources}
        self._unlisted_by_name: dict[str | None, list[KnownFile]] = defaultdict(list)
        with workspace.read_transaction() as connection:
            file_rows = _select_in_batches(connection, select(gallery_files), gallery_files.c.source, self.listed_keys)
            self.files_by_key = {row.source: KnownFile.from_row(row) for row in file_rows}

            subject_ids = {source.subject for source in sources}
            portrait_rows = _select_in_batches(connection, _PORTRAITS_QUERY, portraits.c.subject, subject_ids)
            self.portraits_by_id = {row.id: EnrolledPortrait.from_row(row) for row in portrait_rows}

            # A source without a record can be a moved file only if some record belongs to no source of this run.
            new_sources = [source for source in sources if source.key not in self.files_by_key]
            extra_record_query = select(gallery_files.c.source).offset(len(self.files_by_key)).limit(1)
            self._may_have_moved_files = bool(new_sources and connection.scalar(extra_record_query))
            if self._may_have_moved_files:
                name_hashes = {_hash_name(source) for source in new_sources}
                rows = _select_in_batches(connection, _ENROLLED_FILES_QUERY, gallery_files.c.name, name_hashes)
                for file in self._register_unlisted_files(rows):
                    self._unlisted_by_name[file.name].append(file)
        self._directory_moves = self._detect_directory_moves(new_sources) if self._unlisted_by_name else set()

    def find_previous_record(
        self, source: PortraitSource, stat_signature: str, content_hash: str | None
    ) -> KnownFile | None:
        """Return the record that an earlier run stored for the file of `source`, if there is one.

        `content_hash` is `None` if the file was not read. A file name with both new content and a new subject id counts
        as a new file, because nightly exports reuse their file names.
        """
        if source.key in self.files_by_key:
            return self.files_by_key[source.key]
        root_hash = _hash_root(source)
        name_hash = _hash_name(source)

        if content_hash and self._may_have_moved_files:
            for file in self._find_unlisted_by_content(content_hash):
                is_same_path = file.source == source._replace(subject=self._get_portrait(file).subject).key
                is_same_root = file.root == root_hash or (file.root, root_hash) in self._directory_moves
                # A rename preserves the size and modification time. Exporting the same photo again does not.
                is_renamed = source.is_root_scanned and _has_same_size_and_mtime(file.stamp, stat_signature)
                if is_same_path or (is_same_root and (file.name == name_hash or is_renamed)):
                    return file

        for file in self._unlisted_by_name.get(name_hash, ()):
            is_moved = (file.root, root_hash) in self._directory_moves
            if is_moved and self._get_portrait(file).subject == source.subject:
                return file
        return None

    def _get_portrait(self, file: KnownFile) -> EnrolledPortrait:
        return self.portraits_by_id[str(file.portrait)]

    def _find_unlisted_by_content(self, content_hash: str) -> list[KnownFile]:
        query = _ENROLLED_FILES_QUERY.where(portraits.c.sha256 == content_hash)
        with self._workspace.read_transaction() as connection:
            return self._register_unlisted_files(connection.execute(query))

    def _register_unlisted_files(self, rows: Iterable[Row[Any]]) -> list[KnownFile]:
        """Return the files among `rows` that this run does not list, and add their portraits to `portraits_by_id`.

        `rows` come from `_ENROLLED_FILES_QUERY`.
        """
        files = []
        for row in rows:
            if row.source not in self.listed_keys:
                files.append(KnownFile.from_row(row))
                self.portraits_by_id[row.portrait] = EnrolledPortrait.from_row(row)
        return files

    def _detect_directory_moves(self, new_sources: Sequence[PortraitSource]) -> set[tuple[str | None, str]]:
        """Return the (old, new) root hashes for which at least half of the equally named files have equal content."""
        votes = Counter[tuple[str | None, str]]()
        for source in new_sources:
            root_hash = _hash_root(source)
            files = [file for file in self._unlisted_by_name.get(_hash_name(source), ()) if file.root != root_hash]
            if not files:
                continue
            try:
                content_hash = hash_file(source.path) if source.path.is_file() else None
            except OSError:  # The error is reported when the file is read for enrolment.
                continue
            for file in files:
                votes[file.root, root_hash] += 1 if self._get_portrait(file).sha256 == content_hash else -1
        return {move for move, balance in votes.items() if balance >= 0}


def _select_in_batches(
    connection: Connection, query: Select[Any], column: Column[str], values: Collection[str]
) -> Iterator[Row[Any]]:
    """Yield the rows of `query` whose `column` is in `values`."""
    for batch in batched(sorted(values), _MAX_QUERY_PARAMETERS, strict=False):
        yield from connection.execute(query.where(column.in_(batch)))


def _has_same_size_and_mtime(first_signature: str, second_signature: str) -> bool:
    first = parse_stat_signature(first_signature)
    second = parse_stat_signature(second_signature)
    if first is None or second is None:
        return False
    return first.size == second.size and first.mtime_ns == second.mtime_ns


def _hash_root(source: PortraitSource) -> str:
    return derive_id(str(source.root_directory))


def _hash_name(source: PortraitSource) -> str:
    return derive_id(source.relative_name)
