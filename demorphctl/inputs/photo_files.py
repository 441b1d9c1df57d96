"""Reading of photo files, which distinguishes errors of the file from errors of the infrastructure."""

import errno
import stat
from pathlib import Path

from demorphctl.errors import InfrastructureError, Reason, UnusablePhotoError
from demorphctl.inputs.file_listing import escape_filename
from demorphctl.inputs.limits import MAX_FILE_BYTES, MIB

# Any other errno (EIO, ENOMEM, EMFILE, ESTALE...) may be transient, so it must not become a verdict.
_PERMANENT_ERRNOS = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}


def validate_file_size(size: int) -> None:
    """Raise `UnusablePhotoError` if `size`, in bytes, is zero or exceeds `MAX_FILE_BYTES`."""
    if size == 0:
        raise UnusablePhotoError(Reason.EMPTY_FILE, "The file is empty.")
    if size > MAX_FILE_BYTES:
        raise UnusablePhotoError(
            Reason.FILE_TOO_LARGE,
            f"The file has {size:,} bytes, which is over the limit of {MAX_FILE_BYTES // MIB} MiB; "
            "save a smaller copy.",
        )


def read_photo_bytes(path: Path) -> bytes:
    """Return the content of the regular file at `path`. A pipe or device is never opened, because that could block.

    Raise `UnusablePhotoError` for a permanent error, and `InfrastructureError` for one that may be transient.
    """
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnusablePhotoError(Reason.UNREADABLE_FILE, "This is not a regular file.")
        validate_file_size(status.st_size)
        return path.read_bytes()
    except OSError as error:
        if error.errno in _PERMANENT_ERRNOS:
            raise UnusablePhotoError(Reason.UNREADABLE_FILE, f"The file cannot be read: {error.strerror}.") from error
        raise InfrastructureError(
            f"Reading {escape_filename(path)} failed ({error.strerror}); check the disk and try again."
        ) from error
