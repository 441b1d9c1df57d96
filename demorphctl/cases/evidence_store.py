"""Content-addressed storage of submitted files: each is stored once, under its SHA-256."""

from collections.abc import Iterable
from pathlib import Path

from demorphctl.cases.verdict import StoredImage
from demorphctl.db.ids import hash_bytes
from demorphctl.errors import InfrastructureError
from demorphctl.files import write_atomic
from demorphctl.workspace.workspace import Workspace


class EvidenceError(InfrastructureError):
    """The stored copy of a file is missing or altered."""


def get_evidence_path(workspace: Workspace, sha256: str) -> Path:
    return workspace.home / "evidence" / sha256[:2] / sha256


def store_evidence(workspace: Workspace, sha256: str, data: bytes) -> None:
    """Write and sync `data` unless an intact copy exists. Call `sync_evidence` to make the directory entry durable."""
    path = get_evidence_path(workspace, sha256)
    try:
        if path.read_bytes() == data:
            return
    except FileNotFoundError:
        workspace.ensure_directory("evidence", sha256[:2])
    write_atomic(path, data, sync=True)


def sync_evidence(workspace: Workspace, hashes: Iterable[str]) -> None:
    """Sync the directories that contain the files with these `hashes`."""
    prefixes = {sha256[:2] for sha256 in hashes}
    workspace.sync_directories(*(workspace.ensure_directory("evidence", prefix) for prefix in prefixes))


def read_evidence(workspace: Workspace, sha256: str) -> bytes:
    """Return the submitted file with the hash `sha256`. Raise `EvidenceError` if it is missing or altered."""
    advice = "restore it, submit the file again, or purge its case"
    try:
        data = get_evidence_path(workspace, sha256).read_bytes()
    except FileNotFoundError, IsADirectoryError:
        raise EvidenceError(f"The evidence {sha256} is missing: {advice}.") from None
    if hash_bytes(data) != sha256:
        raise EvidenceError(f"The evidence {sha256} has been altered: {advice}.")
    return data


def read_stored_image(workspace: Workspace, image: StoredImage) -> bytes:
    """Return the data of a verdict's `image`. Raise `EvidenceError` unless it has the hash in the verdict."""
    path = workspace.home / image.path
    if path.is_file():
        data = path.read_bytes()
        if hash_bytes(data) == image.sha256:
            return data
    raise EvidenceError(f"{image.path} is missing or altered: run `demorphctl verify`.")
