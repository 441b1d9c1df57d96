"""Find files in a workspace's reserved directories that no record refers to."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple, get_args

from sqlalchemy import ColumnElement, Connection, select

from demorphctl.cases.case import read_case
from demorphctl.cases.evidence_store import get_evidence_path
from demorphctl.cases.export import get_batch_file_path
from demorphctl.cases.verdict import ImageName, Verdict
from demorphctl.cases.verdict_store import VERDICT_FILE_NAME, get_run_directory
from demorphctl.db.schema import batches, cases, verdicts
from demorphctl.errors import ModelError
from demorphctl.files import PARTIAL_SUFFIX, hash_file
from demorphctl.models.manifest import MANIFEST_FILENAME, load_model
from demorphctl.workspace.workspace import Workspace

_RUN_FILE_NAMES = {VERDICT_FILE_NAME, *(f"{name}.jpg" for name in get_args(ImageName))}


class UntrackedFile(NamedTuple):
    path: Path
    is_leftover: bool
    """True if a running or killed command may have written the file, so that it does not indicate tampering."""


def find_untracked_files(workspace: Workspace, connection: Connection) -> Iterator[UntrackedFile]:
    """Yield the untracked files in `evidence`, `cases`, `batches` and `models`."""
    for path, is_leftover in chain(
        _scan_evidence(workspace, connection),
        _scan_cases(workspace, connection),
        _scan_batches(workspace),
        _scan_models(workspace),
    ):
        is_partial = path.name.startswith(".") and path.name.endswith(PARTIAL_SUFFIX)
        if is_leftover or is_partial:
            yield UntrackedFile(path, is_leftover=True)
        elif path.exists(follow_symlinks=False):  # A running command may have deleted it since the scan.
            yield UntrackedFile(path, is_leftover=False)


def _scan_evidence(workspace: Workspace, connection: Connection) -> Iterator[UntrackedFile]:
    """An unreferenced file that is stored under its own hash is left over from an uncommitted `submit`."""
    for prefix_directory in sorted((workspace.home / "evidence").glob("*")):
        referenced_hashes: set[str] = set()
        for column in (cases.c.sha256, cases.c.reference_sha256):
            query = select(column).where(_has_hex_prefix(column, prefix_directory.name))
            referenced_hashes.update(connection.scalars(query))
        for path in _list_files(prefix_directory):
            if path != get_evidence_path(workspace, path.name):
                yield UntrackedFile(path, is_leftover=False)
            elif path.name not in referenced_hashes:
                yield UntrackedFile(path, is_leftover=path.is_file() and hash_file(path) == path.name)


def _scan_cases(workspace: Workspace, connection: Connection) -> Iterator[UntrackedFile]:
    """The files of an uncommitted run are left over from a worker, which rewrites them on its next attempt."""
    for prefix_directory in sorted((workspace.home / "cases").glob("*")):
        referenced_paths: set[str] = set()
        query = select(verdicts).where(_has_hex_prefix(verdicts.c.case_id, prefix_directory.name))
        for row in connection.execute(query):
            referenced_paths.update(_list_verdict_paths(row.case_id, row.run, row.record))
        for path in _list_files(prefix_directory):
            relative_path = path.relative_to(workspace.home)
            if relative_path.as_posix() not in referenced_paths:
                yield UntrackedFile(path, is_leftover=_is_from_later_run(workspace, connection, relative_path))


def _list_verdict_paths(case_id: str, run: int, record: str) -> list[str]:
    try:
        image_paths = [image.path for image in Verdict.model_validate_json(record).images.values()]
    except ValueError, LookupError, TypeError:  # The verdict's digest check has already reported it.
        image_paths = []
    return [f"{get_run_directory(case_id, run)}/{VERDICT_FILE_NAME}", *image_paths]


def _is_from_later_run(workspace: Workspace, connection: Connection, relative_path: Path) -> bool:
    """Return whether `relative_path` belongs to a run that is in progress or is newer than `connection`'s snapshot."""
    match relative_path.parts:
        case ("cases", _, case_id, run, filename) if run.isdecimal() and filename in _RUN_FILE_NAMES:
            with workspace.read_transaction() as current_connection:
                current_case = read_case(current_connection, case_id)
            snapshot_case = read_case(connection, case_id)
            snapshot_run = snapshot_case.run if snapshot_case else 0
            return current_case is not None and snapshot_run < int(run) <= current_case.run + 1
        case _:
            return False


def _scan_batches(workspace: Workspace) -> Iterator[UntrackedFile]:
    """The batches are read after the files are listed, so that a batch that was just published is known."""
    paths = set(_list_descendant_files(workspace.home / "batches"))
    with workspace.read_transaction() as connection:
        paths -= {get_batch_file_path(workspace, name) for name in connection.scalars(select(batches.c.name))}
    for path in sorted(paths):
        yield UntrackedFile(path, is_leftover=False)


def _scan_models(workspace: Workspace) -> Iterator[UntrackedFile]:
    """The operator may install any model. One that has a manifest but fails to load is reported only if it is bound."""
    for model_directory in sorted((workspace.home / "models").glob("*")):
        manifest_path = model_directory / MANIFEST_FILENAME
        try:
            model_paths = {
                manifest_path,
                *(model_directory / name for name in load_model(model_directory).manifest.files),
            }
        except ModelError:
            model_paths = set(model_directory.glob("*")) if manifest_path.exists() else set()
        is_staging_directory = model_directory.name.endswith(PARTIAL_SUFFIX)
        for path in _list_files(model_directory):
            if path not in model_paths:
                yield UntrackedFile(path, is_leftover=is_staging_directory)


def _has_hex_prefix(column: ColumnElement[str], prefix: str) -> ColumnElement[bool]:
    """Return a range condition, which can use an index. "g" sorts after every hexadecimal digit."""
    return (column >= prefix) & (column < f"{prefix}g")


def _list_files(path: Path) -> list[Path]:
    """Return the files under the directory `path`, or `path` itself if it is not a directory."""
    return _list_descendant_files(path) if path.is_dir() else [path]


def _list_descendant_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir()]
