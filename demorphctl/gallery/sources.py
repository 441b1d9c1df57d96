"""List the files given to `gallery add`, and assign a subject id to each."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from demorphctl.db.ids import derive_id
from demorphctl.errors import InputError
from demorphctl.gallery.store import ERASED_SUBJECT_ID
from demorphctl.inputs.file_listing import escape_filename, find_files
from demorphctl.inputs.identifiers import sanitize_id
from demorphctl.inputs.tabular.photo_tables import TABLE_SUFFIXES, read_gallery_table

SubjectFrom = Literal["stem", "folder"]
"""The values of `--subject-from`: the subject id is the file's stem, or the name of its directory."""


class PortraitSource(NamedTuple):
    """A portrait file, and the subject under which it is to be enrolled."""

    path: Path
    subject: str
    subject_from: SubjectFrom | Literal["table"]
    root_directory: Path
    """The directory that was given, or else the one that contains the table or the file."""
    relative_name: str
    is_root_scanned: bool = False
    """Whether this run lists every file under `root_directory`, so that an unlisted file no longer exists."""
    metadata: str | None = None
    """The table's extra columns, as a JSON object."""

    @property
    def key(self) -> str:
        """The primary key in `gallery_files`."""
        return derive_id(str(self.path), self.subject)


@dataclass(frozen=True)
class SourceListing:
    """The sources of one run. `skipped_count` and `problems` are those of the `FileListing`."""

    files: list[PortraitSource]
    skipped_count: int
    problems: list[str]


def find_portrait_sources(paths: Iterable[Path], subject_from: SubjectFrom, encoding: str = "utf-8") -> SourceListing:
    """List the portraits in `paths`, which are directories, files, or tables with the columns `file` and `subject`.

    `subject_from` applies to the files that are not listed in a table, and `encoding` to CSV tables.
    """
    paths = list(paths)
    table_paths = [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()]
    listing = find_files(path for path in paths if path not in table_paths)
    scanned_directories = [path.resolve() for path in paths if path.is_dir()]

    table_sources = [source for table_path in table_paths for source in _read_table_sources(table_path, encoding)]
    file_sources = [_build_file_source(file.path, subject_from, scanned_directories) for file in listing.files]
    if subject_from == "stem":
        _validate_unique_stems(file_sources, table_sources)
    sources = table_sources + file_sources
    for source in sources:
        if source.subject == ERASED_SUBJECT_ID:
            raise InputError(
                f"The subject id {ERASED_SUBJECT_ID} of {escape_filename(source.path)} is reserved for erased "
                "subjects: rename that subject."
            )

    # Of several sources with one key, the first is kept. A table's row comes first, and has more data than a file name.
    sources_by_key = {source.key: source for source in reversed(sources)}
    return SourceListing(list(reversed(sources_by_key.values())), listing.skipped_count, listing.problems)


def _read_table_sources(table_path: Path, encoding: str) -> list[PortraitSource]:
    root_directory = table_path.parent.resolve()
    return [
        PortraitSource(entry.path, entry.subject, "table", root_directory, entry.name, metadata=entry.metadata)
        for entry in read_gallery_table(table_path, encoding)
    ]


def _build_file_source(path: Path, subject_from: SubjectFrom, scanned_directories: list[Path]) -> PortraitSource:
    subject_id = sanitize_id(path.stem if subject_from == "stem" else path.parent.name)
    scanned_root = next((directory for directory in scanned_directories if path.is_relative_to(directory)), None)
    root_directory = scanned_root or path.parent
    relative_name = escape_filename(path.relative_to(root_directory))
    return PortraitSource(
        path, subject_id, subject_from, root_directory, relative_name, is_root_scanned=scanned_root is not None
    )


def _validate_unique_stems(file_sources: list[PortraitSource], table_sources: list[PortraitSource]) -> None:
    """Raise `InputError` if one of `file_sources` has the same subject id as a different file."""
    path_by_subject = {source.subject: source.path for source in table_sources}
    for source in file_sources:
        first_path = path_by_subject.setdefault(source.subject, source.path)
        if first_path != source.path and first_path.resolve() != source.path.resolve():
            raise InputError(
                f"{escape_filename(first_path)} and {escape_filename(source.path)} would both be the subject "
                f"{source.subject}, so nothing was enrolled: rename one, or assign the subject ids with a CSV or "
                "--subject-from folder."
            )
