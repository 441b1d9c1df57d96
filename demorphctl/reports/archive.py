"""The ZIP archives that leave the office: bundles and disclosures."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO

from demorphctl.db.ids import hash_bytes

type ArchiveMembers = Iterator[tuple[str, bytes]]
"""The path and content of files in the ZIP archive."""

_UNSAFE_FILENAME_PATTERN = re.compile(r'[\\/:*?"<>|\x00-\x1f]|^[. ]|[. ]$')
"""Characters that some file system rejects, or that `sha256sum` reads as an escape."""
_MAX_FILENAME_BYTES = 200


def write_archive(file: IO[bytes], members: Mapping[str, bytes]) -> None:
    """Write `members` to `file` as a ZIP archive, with their checksums in `SHA256SUMS`."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in members.items():
            archive.writestr(path, content)
        archive.writestr("SHA256SUMS", "".join(f"{hash_bytes(content)}  {path}\n" for path, content in members.items()))


def sanitize_filename(filename: str) -> str:
    """Keep the last `_MAX_FILENAME_BYTES` of `filename`, which include its suffix, and replace unsafe characters."""
    truncated = filename.encode()[-_MAX_FILENAME_BYTES:].decode(errors="ignore")
    return _UNSAFE_FILENAME_PATTERN.sub("_", truncated)


def encode_json(value: object) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n"
