"""The directory of a gallery snapshot. Its files are derived from the database, and are used only if unmodified."""

import hmac
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from demorphctl.db.ids import derive_id, get_stat_signature
from demorphctl.files import PARTIAL_SUFFIX, hash_file, open_atomic, write_atomic
from demorphctl.workspace.workspace import Workspace

_HMAC_SUFFIX = ".hmac"


class SnapshotCache:
    """Cache files, each with its HMAC in a sibling file. The key is `gallery_token`, which only the database holds."""

    def __init__(self, workspace: Workspace, gallery_token: str) -> None:
        self._workspace = workspace
        self._hmac_key = gallery_token.encode()
        self._stat_signatures: dict[Path, str] = {}
        self.directory = workspace.ensure_directory("cache") / f"gallery-{derive_id(gallery_token)}"

    @property
    def is_modified(self) -> bool:
        """Whether a file has changed since this object verified or created it.

        The files are memory-mapped, so a change would affect a running search immediately.
        """
        return any(get_stat_signature(path) != signature for path, signature in self._stat_signatures.items())

    def get_verified_path(self, name: str) -> Path | None:
        """Return the path of cache file `name`, or `None` if it is missing or its HMAC does not match."""
        path = self.directory / name
        signature = get_stat_signature(path)
        try:
            if _get_hmac_path(path).read_bytes() != self._compute_hmac(path.name, path):
                return None
        except FileNotFoundError:
            return None
        self._stat_signatures[path] = signature
        return path

    @contextmanager
    def create_file(self, name: str) -> Iterator[IO[bytes]]:
        """Open cache file `name` for writing. It appears atomically when the block exits."""
        path = self._workspace.ensure_directory("cache", self.directory.name) / name
        with open_atomic(path, sync=True) as file:
            yield file
            file.flush()
            # The HMAC is written before the rename, so that no reader finds the file without it.
            write_atomic(_get_hmac_path(path), self._compute_hmac(path.name, Path(file.name)), sync=True)
        self._stat_signatures[path] = get_stat_signature(path)

    def find_corrupt_files(self) -> Iterator[Path]:
        """Yield each cache file whose HMAC is missing or does not match."""
        for path in sorted(self.directory.glob("*")):
            if path.name.endswith((_HMAC_SUFFIX, PARTIAL_SUFFIX)):
                continue
            if not self.get_verified_path(path.name) and path.exists():
                yield path

    def delete_stale_snapshots(self) -> None:
        """Delete the cache directories of all other gallery tokens."""
        for directory in self.directory.parent.glob("gallery-*"):
            if directory != self.directory:
                # On NFS, deletion fails while another worker has a file mapped.
                shutil.rmtree(directory, ignore_errors=True)

    def _compute_hmac(self, name: str, content_path: Path) -> bytes:
        return hmac.digest(self._hmac_key, f"{name} {hash_file(content_path)}".encode(), "sha256")


def _get_hmac_path(path: Path) -> Path:
    return path.with_name(path.name + _HMAC_SUFFIX)
