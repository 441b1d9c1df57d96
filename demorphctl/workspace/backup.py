"""`backup`: copy a workspace to a directory that is then a workspace itself. Workers are not stopped."""

import shutil
from pathlib import Path

from demorphctl.errors import InputError
from demorphctl.files import PARTIAL_SUFFIX, sync_directory
from demorphctl.integrity.audit_log import log_access_event
from demorphctl.workspace.copying import COPIED_DIRECTORIES, copy_workspace
from demorphctl.workspace.layout import RESERVED_FILE_PREFIXES
from demorphctl.workspace.workspace import Workspace

UNFINISHED_MARKER_FILE = "UNFINISHED-BACKUP.txt"


def back_up(workspace: Workspace, destination: Path) -> None:
    """Copy `workspace` to `destination`, which must be missing, empty, or an unfinished backup."""
    destination = destination.resolve()
    if workspace.database.dialect != "sqlite":
        raise InputError(
            f"{workspace.home} is on PostgreSQL: run pg_dump, then copy the directory (see docs/operation.md)."
        )
    marker_path = destination / UNFINISHED_MARKER_FILE
    with workspace.lock("evidence"):
        is_occupied = destination.exists() and _list_contents(destination) and not marker_path.exists()
        if destination.is_relative_to(workspace.home.resolve()) or is_occupied:
            raise InputError(f"{destination} is not empty, or is inside the workspace: choose a new directory.")
        log_access_event(workspace, "exported", "backup:all")
        destination.mkdir(0o700, parents=True, exist_ok=True)
        destination.chmod(0o700)
        # No hidden staging directory is used, so that a killed backup leaves no unnoticed copy of personal data.
        marker_path.write_text("This backup did not finish. Run it again, or delete this directory.\n")
        _delete_backup_files(destination)
        try:
            copy_workspace(workspace.home, workspace.database, destination)
        except BaseException:
            _delete_backup_files(destination)
            marker_path.unlink()
            raise
        marker_path.unlink()
    sync_directory(destination)
    sync_directory(destination.parent)


def _list_contents(directory: Path) -> list[Path]:
    """List `directory` without the marker file and `lost+found`, which an empty mount point has."""
    return [path for path in directory.iterdir() if path.name not in ("lost+found", UNFINISHED_MARKER_FILE)]


def _delete_backup_files(destination: Path) -> None:
    """Delete only what a backup writes: a user may have added files to `destination` since a backup was killed."""
    for path in _list_contents(destination):
        if path.name in COPIED_DIRECTORIES:
            shutil.rmtree(path)
        elif path.name.startswith(RESERVED_FILE_PREFIXES) or path.name.endswith(PARTIAL_SUFFIX):
            path.unlink()
