"""Exception types, their exit codes, and the translation of system errors. Every message says what to do next."""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, StrEnum

PATH_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError, FileExistsError)
# ONNX Runtime, CUDA and OpenCV raise their own exception types when an allocation fails.
OUT_OF_MEMORY_PATTERN = re.compile(
    "bad_alloc|failed to allocate|insufficient memory|out of memory|start new thread", re.IGNORECASE
)


class ExitCode(IntEnum):
    OK = 0
    WORK_FAILED = 1
    BAD_INPUT = 2
    NO_WORKSPACE = 3
    BAD_MODEL = 4
    UNAVAILABLE = 5
    INFRASTRUCTURE_ERROR = 6
    CHECK_FAILED = 7
    INTERRUPTED = 130


class DemorphError(Exception):
    """An error that the user can act on. It is shown as one sentence, without a traceback."""

    exit_code = ExitCode.WORK_FAILED


class InputError(DemorphError):
    """An argument, table or directory is invalid."""

    exit_code = ExitCode.BAD_INPUT


class WorkspaceError(DemorphError):
    """The workspace is missing, or is incompatible with this version."""

    exit_code = ExitCode.NO_WORKSPACE


class ModelError(DemorphError):
    """A model is missing, altered or unsuitable."""

    exit_code = ExitCode.BAD_MODEL


class UnavailableError(DemorphError):
    """A device, an optional dependency or a download is unavailable on this machine."""

    exit_code = ExitCode.UNAVAILABLE


class InfrastructureError(DemorphError):
    """The disk, the memory or the database failed. It is never attributed to a photo."""

    exit_code = ExitCode.INFRASTRUCTURE_ERROR


class IntegrityError(DemorphError):
    """An integrity check or a health check found a violation."""

    exit_code = ExitCode.CHECK_FAILED


class Reason(StrEnum):
    """Why a verdict is `unprocessable` or `inconclusive`. Scripts depend on these values."""

    EMPTY_FILE = "empty_file"
    UNREADABLE_FILE = "unreadable_file"
    FILE_TOO_LARGE = "file_too_large"
    NOT_AN_IMAGE = "not_an_image"
    TRUNCATED_IMAGE = "truncated_image"
    CORRUPT_IMAGE = "corrupt_image"
    BAD_FACE_RECORD = "bad_face_record"
    TOO_MANY_PIXELS = "too_many_pixels"
    IMAGE_TOO_THIN = "image_too_thin"
    GENERATED_IMAGE = "generated_image"
    NO_FACE = "no_face"
    FACE_TOO_SMALL = "face_too_small"
    MULTIPLE_FACES = "multiple_faces"
    POOR_QUALITY = "poor_quality"
    AMBIGUOUS_APPLICANT = "ambiguous_applicant"
    UNUSABLE_REFERENCE = "unusable_reference"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    NO_GALLERY = "no_gallery"
    NO_CALIBRATION = "no_calibration"
    GALLERY_TOO_SMALL = "gallery_too_small"


FAILURE_REASONS = (Reason.CRASHED, Reason.TIMED_OUT)
"""The reasons for which an examination did not finish, so that another attempt may succeed."""


class UnusablePhotoError(InputError):
    """The photo itself is unusable, so a retry on any machine would fail in the same way."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import inside the block to an `UnavailableError` with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f"This needs {error.name}: in the demorphctl checkout, run: pip install '.[{extra}]'"
        ) from error


def translate_exception(error: BaseException) -> DemorphError | None:
    """Return the `DemorphError` to show for `error`, or `None` if `error` indicates a bug in this program."""
    if isinstance(error, DemorphError):
        return error
    if isinstance(error, MemoryError) or OUT_OF_MEMORY_PATTERN.search(str(error)):
        return InfrastructureError("The machine ran out of memory: free some, or use fewer --jobs, and run this again.")
    if isinstance(getattr(error, "orig", error), UnicodeEncodeError):
        return InputError("An argument is not text in this terminal's encoding: type it again, or set LANG.")
    if isinstance(error, OSError):
        return _translate_os_error(error)
    # Importing SQLAlchemy is slow, and its errors can only occur in a command that has already imported it.
    sqlalchemy_errors = sys.modules.get("sqlalchemy.exc")
    if sqlalchemy_errors and isinstance(error, sqlalchemy_errors.DBAPIError):
        # Show only the driver's first line, because SQLAlchemy's message quotes the statement and its values.
        driver_message = str(error.orig).partition("\n")[0].rstrip(".")
        return InfrastructureError(
            f"The database failed ({driver_message}); run `demorphctl doctor`, then run this again."
        )
    return None


def _translate_os_error(error: OSError) -> DemorphError:
    if error.errno in (errno.EBADF, errno.EPIPE) and not error.filename:
        return InfrastructureError("The output was closed before all of it was written.")
    description = str(error.strerror or error)
    if error.filename:
        description += f": {error.filename2 or error.filename}"
    if isinstance(error, PATH_ERRORS) or error.errno == errno.ENAMETOOLONG:
        return InputError(f"{description}; check the path.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return InfrastructureError(f"{description}; free some space and run this again.")
    return InfrastructureError(f"{description}; correct that and run this again.")
