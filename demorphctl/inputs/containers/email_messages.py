"""Extraction of the attachments and inline images of an e-mail message."""

import codecs
import email
import re

from demorphctl.errors import Reason, UnusablePhotoError
from demorphctl.inputs.limits import MAX_EMAIL_LINES, MAX_EMAIL_PARTS

# An optional mbox separator, any header fields and continuation lines, and then a MIME header field.
_MIME_HEADER = re.compile(
    rb"(?:From .*\n)?(?:(?:[!-9;-~]++:|[ \t]).*\n){0,2000}?(?:MIME-Version|Content-Type):", re.IGNORECASE
)


def is_email_message(data: bytes) -> bool:
    """Return whether `data` starts with the header of a MIME message."""
    return _MIME_HEADER.match(data.removeprefix(codecs.BOM_UTF8)) is not None


def extract_email_attachments(data: bytes) -> list[bytes]:
    """Return the content of each part of the message `data`, including those of forwarded messages."""
    limit_error = UnusablePhotoError(
        Reason.FILE_TOO_LARGE,
        f"The e-mail is over the limit of {MAX_EMAIL_LINES:,} lines or {MAX_EMAIL_PARTS} parts; save its photo alone.",
    )
    if data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n") > MAX_EMAIL_LINES:
        raise limit_error
    try:
        parts = list(email.message_from_bytes(data.removeprefix(codecs.BOM_UTF8)).walk())
    except RecursionError:
        raise limit_error from None
    except (ValueError, TypeError) as error:  # Raised for some malformed RFC 2231 parameters.
        raise UnusablePhotoError(Reason.CORRUPT_IMAGE, "The e-mail has a malformed header.") from error
    if len(parts) > MAX_EMAIL_PARTS:
        raise limit_error
    payloads = (part.get_payload(decode=True) for part in parts)
    return [payload for payload in payloads if isinstance(payload, bytes)]
