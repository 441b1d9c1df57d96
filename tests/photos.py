"""Helpers that create input files from the bundled sample, and that inspect outputs."""

import csv
import io
import os
from pathlib import Path

from demorphctl.morphs.blend import MorphParameters
from demorphctl.morphs.file_morphing import morph_files
from tests.conftest import SAMPLE_DIRECTORY

MORPH_PATH = SAMPLE_DIRECTORY / "flagged" / "photo-02.jpg"
APPLICANT_ID = "S010"
HIDDEN_ID = "S012"
"""With `APPLICANT_ID`, the contributors of `MORPH_PATH`."""
PAST_TIMESTAMP = 1e9
"""`submit` waits for recently modified files, so test inputs get this modification time."""


def copy_photo(path: Path, source: Path = MORPH_PATH, fault: str | None = None) -> Path:
    """Copy `source` to `path` with trailing bytes, which change its hash but not its pixels.

    `fault` appends a marker for `faults/sitecustomize.py`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(source.read_bytes() + os.fsencode(path) + (f"FAULT:{fault}".encode() if fault else b""))
    os.utime(path, (PAST_TIMESTAMP, PAST_TIMESTAMP))
    return path


def create_batch_directory(directory: Path, count: int = 4) -> Path:
    """Copy the sample's first `count` flagged photos into `directory`."""
    for source in sorted((SAMPLE_DIRECTORY / "flagged").iterdir())[:count]:
        copy_photo(directory / source.name, source)
    return directory


def summarize_verdicts(verdicts: dict[str, dict]) -> dict[str, tuple]:
    """Reduce each verdict to the fields that do not depend on ids or timestamps."""
    return {
        file: (verdict["outcome"], verdict["reason"], verdict["candidates"], verdict["matched"])
        for file, verdict in verdicts.items()
    }


def find_files_containing(directory: Path, *patterns: bytes) -> list[str]:
    paths = (path for path in directory.rglob("*") if path.is_file())
    return [
        str(path.relative_to(directory)) for path in paths if any(pattern in path.read_bytes() for pattern in patterns)
    ]


def write_csv_file(path: Path, *rows: object, encoding: str = "utf-8") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def parse_csv_rows(text: str) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


def create_morph(path: Path, applicant_id: str, hidden_id: str) -> Path:
    """Write to `path` a morph of the live capture of `applicant_id` and the portrait of `hidden_id`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    morph_files(
        SAMPLE_DIRECTORY / "live" / f"{applicant_id}.jpg",
        SAMPLE_DIRECTORY / "gallery" / f"{hidden_id}.jpg",
        path,
        MorphParameters(splice=True),
    )
    os.utime(path, (PAST_TIMESTAMP, PAST_TIMESTAMP))
    return path
