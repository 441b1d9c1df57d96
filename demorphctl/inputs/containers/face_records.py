"""Extraction of images from passport-chip DG2 files and binary ISO/IEC 19794-5 and 39794-5 face records.

Only the fields that locate each image are parsed. The descriptive fields are unused, and often wrong on real chips.
"""

import re
from collections.abc import Iterator
from itertools import islice

from asn1crypto import parser

from demorphctl.errors import Reason, UnusablePhotoError
from demorphctl.inputs.limits import MAX_PAGES, MAX_RECORD_BYTES, MAX_RECORD_FIELDS, MIB

type _Tag = tuple[int, int]  # ASN.1 tag class and tag number.
_UNIVERSAL = 0
_APPLICATION = 1
_CONTEXT = 2

# The nested elements of ICAO Doc 9303 part 10, outermost first.
_DG2_TAG_PATH: list[_Tag] = [
    (_APPLICATION, 21),  # 75: DG2
    (_APPLICATION, 97),  # 7F61: group of templates
    (_APPLICATION, 96),  # 7F60: one template
    (_APPLICATION, 46),  # 5F2E or 7F2E: its data block
]
# The nested elements from DG2 to an ISO/IEC 39794-5 image. A `depth` is an index into this list.
_IMAGE_TAG_PATH: list[_Tag] = [
    *_DG2_TAG_PATH,
    (_CONTEXT, 1),  # A1: standardized data block
    (_APPLICATION, 5),  # 65: FaceImageDataBlock
    (_CONTEXT, 1),  # representationBlocks
    (_UNIVERSAL, 16),  # one RepresentationBlock
    (_CONTEXT, 1),  # imageRepresentation
    (_CONTEXT, 0),  # base
    (_CONTEXT, 0),  # imageRepresentation2DBlock
    (_CONTEXT, 0),  # representationData2D
]

_ISO_19794_SIGNATURE = b"FAC\x00"
_ISO_19794_VERSION_2011 = b"030\x00"
_ISO_19794_VERSIONS = (b"010\x00", b"020\x00", _ISO_19794_VERSION_2011)
_LANDMARK_BYTES = 8
_QUALITY_SCORE_BYTES = 5

# Some chip readers and issuers store a bare JPEG 2000 or JPEG in place of a face record.
_BARE_IMAGE_PATTERN = rb"\x00\x00\x00\x0cjP  |\xff\x4f\xff\x51|\xff\xd8\xff"
_BER_LENGTH_PATTERN = rb"(?:[\x00-\x80]|\x81.|\x82..|\x83...|\x84....)"
# A file may start with any of the first elements of `_IMAGE_TAG_PATH`; these are their signatures, by depth.
# A tag alone may equal the first letter of a text file, so the start of the element's contents must match too.
_ASN1_SIGNATURES = [
    re.compile(tag + _BER_LENGTH_PATTERN + b"(?:" + contents + b"|" + _BARE_IMAGE_PATTERN + b")", re.DOTALL)
    for tag, contents in [
        (rb"\x75", rb"\x7f\x61"),
        (rb"\x7f\x61", rb"\x02\x01"),
        (rb"\x7f\x60", rb"\xa1"),
        (rb"[\x5f\x7f]\x2e", rb"(?:FAC\x00|\xa1)"),
        (rb"\xa1", rb"\x65"),
        (rb"\x65", rb"\xa0.\x80"),
    ]
]


def is_face_record(data: bytes) -> bool:
    """Return whether `data` starts like a DG2 file, an element of one, or a binary ISO face record."""
    return data.startswith(_ISO_19794_SIGNATURE) or _detect_asn1_depth(data) is not None


def extract_record_images(record: bytes) -> list[bytes]:
    """Return the encoded images in `record`, in order."""
    validate_record_size(record)
    depth = _detect_asn1_depth(record)
    if depth is None:
        image_iterator = _iter_iso_19794_images(record)
    else:
        # Only the first element is read, because chip dumps are padded to the size of the chip's file.
        _, contents, _ = _parse_first_element(record, Reason.TRUNCATED_IMAGE)
        image_iterator = _iter_asn1_images(contents, depth + 1)
    return collect_face_images(image_iterator)


def collect_face_images(image_iterator: Iterator[bytes]) -> list[bytes]:
    """Return the images of a record, or raise if it has none. Stop at `MAX_PAGES` + 1, which suffices to reject it."""
    images = list(islice(image_iterator, MAX_PAGES + 1))
    if not images:
        raise make_record_error("it holds no two-dimensional face image")
    return images


def validate_record_size(record: bytes) -> None:
    """Raise `UnusablePhotoError` if `record` exceeds `MAX_RECORD_BYTES`."""
    if len(record) > MAX_RECORD_BYTES:
        raise UnusablePhotoError(
            Reason.FILE_TOO_LARGE,
            f"The face record has {len(record):,} bytes, which is over the limit of {MAX_RECORD_BYTES // MIB} MiB.",
        )


def make_record_error(cause: str) -> UnusablePhotoError:
    """Return a `bad_face_record` error whose message ends with the clause `cause`."""
    return UnusablePhotoError(Reason.BAD_FACE_RECORD, f"The face record cannot be read: {cause}.")


def _detect_asn1_depth(data: bytes) -> int | None:
    """Return the depth of the element that `data` starts with, or `None` if no signature matches."""
    for depth, signature in enumerate(_ASN1_SIGNATURES):
        if signature.match(data):
            return depth
    return None


def _parse_first_element(data: bytes, error_reason: Reason) -> tuple[_Tag, bytes, bytes]:
    """Return the tag and contents of the first ASN.1 element in `data`, and the bytes that follow it."""
    try:
        tag_class, _, tag_number, header, contents, trailer = parser.parse(data)
    except ValueError as error:
        raise UnusablePhotoError(error_reason, "The face record is shorter than a field's declared length.") from error
    element_size = len(header) + len(contents) + len(trailer)
    return (tag_class, tag_number), contents, data[element_size:]


def _iter_asn1_images(contents: bytes, depth: int) -> Iterator[bytes]:
    """Yield the images that are reached from `contents` along `_IMAGE_TAG_PATH[depth:]`."""
    if depth == len(_IMAGE_TAG_PATH) or re.match(_BARE_IMAGE_PATTERN, contents):
        yield contents
        return
    if depth == len(_DG2_TAG_PATH) and contents.startswith(_ISO_19794_SIGNATURE):
        yield from _iter_iso_19794_images(contents)
        return
    remaining = contents
    for _ in range(MAX_RECORD_FIELDS):
        if not remaining:
            return
        tag, child_contents, remaining = _parse_first_element(remaining, Reason.BAD_FACE_RECORD)
        if tag == _IMAGE_TAG_PATH[depth]:
            yield from _iter_asn1_images(child_contents, depth + 1)
    raise make_record_error(f"an element has {MAX_RECORD_FIELDS} fields or more")


class _FieldReader:
    """A sequential reader of big-endian fields that raises `overrun_error` on a read past the end of `data`."""

    def __init__(self, data: bytes, overrun_error: UnusablePhotoError) -> None:
        self._remaining = memoryview(data)
        self._overrun_error = overrun_error

    def read_bytes(self, size: int) -> bytes:
        if not 0 <= size <= len(self._remaining):
            raise self._overrun_error
        field = bytes(self._remaining[:size])
        self._remaining = self._remaining[size:]
        return field

    def read_integer(self, size: int) -> int:
        return int.from_bytes(self.read_bytes(size))

    def read_remaining(self) -> bytes:
        return self.read_bytes(len(self._remaining))

    def skip(self, size: int) -> None:
        self.read_bytes(size)


def _iter_iso_19794_images(record: bytes) -> Iterator[bytes]:
    reader = _FieldReader(record, UnusablePhotoError(Reason.TRUNCATED_IMAGE, "The face record ends too early."))
    reader.skip(len(_ISO_19794_SIGNATURE))
    version = reader.read_bytes(4)
    if version not in _ISO_19794_VERSIONS:
        raise make_record_error(f"its ISO/IEC 19794-5 version is {version!r}, not 010, 020 or 030")
    is_2011_edition = version == _ISO_19794_VERSION_2011
    declared_size = reader.read_integer(4)
    if declared_size <= len(record):  # The record is complete, so an overrun means corruption and not truncation.
        reader = _FieldReader(reader.read_remaining(), make_record_error("an image is longer than the record"))
    image_count = reader.read_integer(2)
    if is_2011_edition:
        reader.skip(3)  # Certification flag and temporal semantics.
    for _ in range(image_count):
        block_size = reader.read_integer(4)  # Includes this field.
        block = reader.read_bytes(block_size - 4)
        block_reader = _FieldReader(block, make_record_error("the fields of an image overrun its block"))
        yield _read_2011_image(block_reader) if is_2011_edition else _read_2005_image(block_reader)


def _read_2005_image(reader: _FieldReader) -> bytes:
    landmark_count = reader.read_integer(2)
    reader.skip(14)  # Facial information.
    reader.skip(_LANDMARK_BYTES * landmark_count)
    reader.skip(12)  # Image information.
    return reader.read_remaining()


def _read_2011_image(reader: _FieldReader) -> bytes:
    reader.skip(14)  # Capture time and device.
    quality_score_count = reader.read_integer(1)
    reader.skip(_QUALITY_SCORE_BYTES * quality_score_count)
    landmark_count = reader.read_integer(2)
    reader.skip(15)  # Facial information.
    reader.skip(_LANDMARK_BYTES * landmark_count)
    reader.skip(11)  # Image information.
    image_size = reader.read_integer(4)
    return reader.read_bytes(image_size)
