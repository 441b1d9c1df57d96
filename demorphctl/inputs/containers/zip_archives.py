"""Reading of ZIP archives within size limits. Nothing is extracted to disk, so member names are never used as paths."""

import codecs
import copy
import errno
import io
import re
import stat
import struct
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import inflate64

from demorphctl.errors import Reason, UnusablePhotoError
from demorphctl.inputs.file_listing import escape_filename, is_ignored_filename
from demorphctl.inputs.limits import MAX_ARCHIVE_BYTES, MAX_ARCHIVE_FILES, MAX_NESTING_DEPTH, MIB
from demorphctl.inputs.photo_files import validate_file_size
from demorphctl.inputs.raster.image_formats import is_image

ZIP_SIGNATURE = b"PK\x03\x04"

_DOCUMENT_MAIN_PART = re.compile(r"content\.xml|(word|xl|ppt)/.*\.xml")
_DOCUMENT_MARKER_FILES = {"[Content_Types].xml", "mimetype"}  # Office Open XML and OpenDocument.
_DOCUMENT_NON_PICTURE = re.compile(r"(docProps|Thumbnails)/.*|.*\.(xml|rels)", re.IGNORECASE)
# Written by .NET and Java archivers.
_PACKAGE_METADATA = re.compile(r"\[Content_Types]\.xml|mimetype|META-INF/.*|.*\.(rels|psmdcp)")

_ENCRYPTED_FLAG = 1
_UTF8_NAME_FLAG = 1 << 11
_DOS_DIRECTORY_ATTRIBUTE = 0x10
_DEFLATE64 = 9
_DEFLATE64_CHUNK_BYTES = 1024  # Decompresses to at most 32 MiB.
# For any other compression method, `zipfile` does not limit decompression to the requested size.
_SUPPORTED_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, _DEFLATE64)
# Windows writes member names in the DOS code page of its locale. Code page 850 has all Latin letters of 437.
_DOS_CODE_PAGES = {
    **dict.fromkeys(("utf-8", "utf-8-sig", "utf-16", "cp1252", "iso8859-1", "iso8859-15"), "cp850"),
    "cp1250": "cp852",
    "cp1251": "cp866",
    "cp1253": "cp737",
    "cp1254": "cp857",
    "cp1255": "cp862",
    "cp1256": "cp720",
    "cp1257": "cp775",
}

type ArchiveMember = tuple[str, bytes | UnusablePhotoError]
"""A member's escaped name, and its content or the error that prevents reading it."""


def is_zip_archive(data: bytes) -> bool:
    """Return whether `data` starts with a ZIP local file header."""
    return data.startswith(ZIP_SIGNATURE)


def is_batch_archive(file: IO[bytes]) -> bool:
    """Return whether each member of the archive `file` is a separate case.

    An office document, an archive of one photo, and a corrupt archive are each a single case.
    """
    try:
        with _open_archive(file) as archive:
            if _is_office_document(archive):
                return False
            members = _list_members(archive)
    except UnusablePhotoError:
        return False
    if len(members) == 1:
        return members[0].filename.lower().endswith(".zip")
    return len(members) > 1


def extract_archived_images(data: bytes) -> list[bytes]:
    """Return the only file in the archive `data`, or all of its images if it is an office document."""
    with _open_archive(io.BytesIO(data)) as archive:
        members = _list_members(archive)
        is_document = _is_office_document(archive)
        if len(members) != 1 and not is_document:
            raise UnusablePhotoError(Reason.NOT_AN_IMAGE, f"This archive holds {len(members)} files: give one photo.")
        if members:
            validate_file_size(sum(member.file_size for member in members))
        files = [_read_member(archive, member) for member in members]
    return list(filter(is_image, files)) if is_document else files


def iter_archive_members(file: IO[bytes], encoding: str = "utf-8") -> Iterator[ArchiveMember]:
    """Yield each member of the batch archive `file`, and of the batch archives nested in it.

    `encoding` is the office's text encoding, which determines the DOS code page of names that are not Unicode.
    Raise `UnusablePhotoError` if the outermost archive is corrupt or over a limit. Yield all other errors.
    """
    return _iter_members(file, encoding, _ArchiveBudget(), prefix="", depth=1)


@dataclass
class _ArchiveBudget:
    """The running totals of an archive and the archives nested in it."""

    file_count: int = 0
    uncompressed_bytes: int = 0

    def consume(self, members: list[zipfile.ZipInfo], depth: int) -> None:
        """Add `members`, of an archive at nesting level `depth`, and raise if a limit is exceeded."""
        self.file_count += len(members)
        self.uncompressed_bytes += sum(member.file_size for member in members)
        if self.file_count > MAX_ARCHIVE_FILES:
            limit = f"{MAX_ARCHIVE_FILES:,} files ({self.file_count:,})"
        elif self.uncompressed_bytes > MAX_ARCHIVE_BYTES:
            limit = f"{MAX_ARCHIVE_BYTES // MIB:,} MiB uncompressed ({self.uncompressed_bytes:,} bytes)"
        elif depth > MAX_NESTING_DEPTH:
            limit = f"{MAX_NESTING_DEPTH} nesting levels"
        else:
            return
        raise UnusablePhotoError(Reason.FILE_TOO_LARGE, f"The archive is over the limit of {limit}; extract it first.")


def _iter_members(
    file: IO[bytes], encoding: str, budget: _ArchiveBudget, prefix: str, depth: int
) -> Iterator[ArchiveMember]:
    with _open_archive(file) as archive:
        members = _list_members(archive)
        budget.consume(members, depth)
        for member in members:
            name = prefix + escape_filename(_decode_member_name(member, encoding).replace("\\", "/"))
            try:
                data = _read_member(archive, member)
                if is_zip_archive(data) and is_batch_archive(io.BytesIO(data)):
                    yield from _iter_members(io.BytesIO(data), encoding, budget, f"{name}/", depth + 1)
                else:
                    yield name, data
            except UnusablePhotoError as error:
                yield name, error


def _decode_member_name(member: zipfile.ZipInfo, encoding: str) -> str:
    """Return the name of `member`. `zipfile` assumes code page 437 unless the archive declares a Unicode name."""
    if member.flag_bits & _UTF8_NAME_FLAG or member.filename != member.orig_filename:
        return member.filename
    raw_name = member.filename.encode("cp437")
    try:
        return unicodedata.normalize("NFC", raw_name.decode())  # macOS writes UTF-8 in NFD, without the flag.
    except UnicodeDecodeError:
        return raw_name.decode(_DOS_CODE_PAGES.get(codecs.lookup(encoding).name, encoding), "backslashreplace")


def _is_office_document(archive: zipfile.ZipFile) -> bool:
    names = archive.namelist()
    return not _DOCUMENT_MARKER_FILES.isdisjoint(names) and any(map(_DOCUMENT_MAIN_PART.fullmatch, names))


def _list_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """Return the possible pictures of an office document, or the files of another `archive` that are not ignored."""
    members = archive.infolist()
    if _is_office_document(archive):
        return [
            member for member in members if member.file_size and not _DOCUMENT_NON_PICTURE.fullmatch(member.filename)
        ]
    names = [member.filename.replace("\\", "/") for member in members]
    parent_names = {name.rpartition("/")[0] for name in names}
    return [
        member
        for member, name in zip(members, names, strict=True)
        if not (_is_directory(member) or (name in parent_names and not member.file_size) or _is_ignored_member(name))
    ]


def _is_directory(member: zipfile.ZipInfo) -> bool:
    """Return whether `member` is a directory. Some archivers mark one only by its DOS or Unix attributes."""
    has_attribute = bool(member.external_attr & _DOS_DIRECTORY_ATTRIBUTE) or stat.S_ISDIR(member.external_attr >> 16)
    return member.filename.endswith(("/", "\\")) or (has_attribute and not member.file_size)


def _is_ignored_member(name: str) -> bool:
    # The components "." and ".." are not hidden files.
    parts = (part for part in name.split("/") if part.strip("."))
    return _PACKAGE_METADATA.fullmatch(name) is not None or any(map(is_ignored_filename, parts))


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    validate_file_size(member.file_size)
    if member.flag_bits & _ENCRYPTED_FLAG:
        raise UnusablePhotoError(Reason.UNREADABLE_FILE, "The archive member is encrypted: extract it first.")
    if member.compress_type not in _SUPPORTED_COMPRESSION_METHODS:
        raise UnusablePhotoError(
            Reason.UNREADABLE_FILE,
            f"The archive member uses the unsupported compression method {member.compress_type}: extract it first.",
        )
    with _translate_zip_errors():
        if member.compress_type == _DEFLATE64:
            return _read_deflate64_member(archive, member)
        with archive.open(member) as file:
            return file.read(member.file_size + 1)


def _read_deflate64_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Decompress `member`, which `zipfile` can only read as stored bytes, and verify its size and CRC."""
    stored_member = copy.copy(member)
    stored_member.compress_type = zipfile.ZIP_STORED
    stored_member.file_size = member.compress_size
    del stored_member.CRC
    inflater = inflate64.Inflater()
    content = bytearray()
    with archive.open(stored_member) as file:
        while len(content) <= member.file_size and (chunk := file.read(_DEFLATE64_CHUNK_BYTES)):
            content += inflater.inflate(chunk)
    if len(content) != member.file_size or zlib.crc32(content) != member.CRC:
        raise zipfile.BadZipFile("The size or CRC of a Deflate64 member does not match its header")
    return bytes(content)


def _open_archive(file: IO[bytes]) -> zipfile.ZipFile:
    with _translate_zip_errors():
        return zipfile.ZipFile(file)


@contextmanager
def _translate_zip_errors() -> Iterator[None]:
    """Convert the exceptions that `zipfile` raises for malformed input to `UnusablePhotoError`."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError, struct.error) as error:
        raise UnusablePhotoError(Reason.CORRUPT_IMAGE, "The archive is damaged, or ends too early.") from error
    except OSError as error:
        if error.errno != errno.EINVAL:  # EINVAL results from a seek to a negative offset.
            raise
        raise UnusablePhotoError(Reason.CORRUPT_IMAGE, "The archive is damaged.") from error
