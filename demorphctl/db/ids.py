"""The stored forms of ids, hashes, timestamps and file signatures. A change here invalidates existing workspaces."""

import hashlib
import json
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

ID_LENGTH = 16
UNREADABLE_SIGNATURE = "unreadable"


class FileStat(NamedTuple):
    """The fields of a stat signature."""

    size: int
    mtime_ns: int
    ctime_ns: int


def hash_values(*values: str | float | None) -> str:
    """Return the hexadecimal SHA-256 of `values` encoded as a JSON array."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def derive_id(*values: str | None) -> str:
    """Return an opaque id that is the same for the same `values` on every machine."""
    return hash_values(*values)[:ID_LENGTH]


def generate_id() -> str:
    """Return a random id, for a record whose content could be guessed from a derived id."""
    return secrets.token_hex(ID_LENGTH // 2)


def hash_bytes(data: bytes) -> str:
    """Return the hexadecimal SHA-256 of `data`."""
    return hashlib.sha256(data).hexdigest()


def format_timestamp(time: datetime | None = None) -> str:
    """Format `time`, or the current time, as ISO 8601 in UTC with milliseconds. The strings sort chronologically."""
    return (time or datetime.now(UTC)).astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def get_stat_signature(path: Path) -> str:
    """Return `SIZE:MTIME_NS:CTIME_NS` for `path`, which detects a change to the file without reading it."""
    try:
        status = path.stat()
    except OSError:
        return UNREADABLE_SIGNATURE
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def parse_stat_signature(signature: str) -> FileStat | None:
    """Return the fields of `signature`, or None if its file was unreadable."""
    if signature == UNREADABLE_SIGNATURE:
        return None
    return FileStat(*map(int, signature.split(":")))
