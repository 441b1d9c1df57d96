"""The table of supported container formats. To support another, add an entry to `CONTAINER_FORMATS`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from demorphctl.inputs.containers.email_messages import extract_email_attachments, is_email_message
from demorphctl.inputs.containers.encoded_images import (
    extract_base64_file,
    extract_xml_images,
    is_base64_file,
    is_xml_face_record,
)
from demorphctl.inputs.containers.face_records import extract_record_images, is_face_record
from demorphctl.inputs.containers.jpeg_xl import convert_jpeg_xl, is_jpeg_xl
from demorphctl.inputs.containers.nist_transactions import (
    extract_nist_images,
    extract_nist_xml_images,
    is_nist_transaction,
    is_nist_xml,
)
from demorphctl.inputs.containers.zip_archives import extract_archived_images, is_zip_archive


@dataclass(frozen=True)
class ContainerFormat:
    """A file format whose payload is one or more files in other supported formats."""

    name: str
    matches: Callable[[bytes], bool]
    """Return whether a file's content is in this format."""
    extract_files: Callable[[bytes], list[bytes]]
    """Return the contained files, or raise `UnusablePhotoError`. The caller decodes each recursively."""
    unknown_files: Literal["raise", "bad_record", "skip"] = "raise"
    """Whether a contained file of unknown format gives `not_an_image`, gives `bad_face_record`, or is skipped."""


CONTAINER_FORMATS = (
    ContainerFormat("ZIP archive or office document", is_zip_archive, extract_archived_images),
    ContainerFormat("DG2 or binary ISO face record", is_face_record, extract_record_images, unknown_files="bad_record"),
    ContainerFormat("ANSI/NIST-ITL transaction", is_nist_transaction, extract_nist_images),
    ContainerFormat("ISO/IEC 39794-5 XML record", is_xml_face_record, extract_xml_images),
    ContainerFormat("ANSI/NIST-ITL XML transaction", is_nist_xml, extract_nist_xml_images),
    ContainerFormat("JPEG XL", is_jpeg_xl, convert_jpeg_xl),
    ContainerFormat("e-mail", is_email_message, extract_email_attachments, unknown_files="skip"),
    ContainerFormat("base64 or data URI", is_base64_file, extract_base64_file),
)


def detect_container_format(data: bytes) -> ContainerFormat | None:
    """Return the first entry of `CONTAINER_FORMATS` that matches `data`, or `None` if `data` is not a container."""
    for container_format in CONTAINER_FORMATS:
        if container_format.matches(data):
            return container_format
    return None
