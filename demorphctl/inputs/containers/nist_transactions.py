"""Extraction of face images from ANSI/NIST-ITL transactions, in the traditional and the XML encoding."""

import re
from collections.abc import Iterator
from itertools import islice
from xml.etree.ElementTree import Element

from demorphctl.inputs.containers.encoded_images import decode_base64, is_xml_with_element, parse_xml_record
from demorphctl.inputs.containers.face_records import collect_face_images, make_record_error, validate_record_size

_FIRST_FIELD = re.compile(rb"1\.0{1,8}1:\d+\x1d")
_LENGTH_FIELD = re.compile(rb"(?P<record_type>\d{1,3})\.0{0,8}1:(?P<length>\d{1,12})")
_IMAGE_RECORD_TYPE = 10
_MAX_RECORDS = 1000  # The standard's limit.
_BINARY_LENGTH_BYTES = 4  # Records of types 3 to 8 have no tags, and start with their length.
_IMAGE_FIELD_TAG = re.compile(rb"\x1d10\.0{0,6}999:")  # Text cannot contain the separator, but image data can.
_FIELD_NUMBERS = {"IMT": 3, "HLL": 6, "VLL": 7, "CGA": 11, "CSP": 12}

_NETPBM_HEADER_BY_PIXEL_BYTES = {1: ("P5", 255), 2: ("P5", 65535), 3: ("P6", 255), 6: ("P6", 65535)}


def is_nist_transaction(data: bytes) -> bool:
    """Return whether `data` starts with the length field of a Type-1 record."""
    return _FIRST_FIELD.match(data) is not None


def extract_nist_images(transaction: bytes) -> list[bytes]:
    """Return the images of the Type-10 records in `transaction` that show a face, and not a scar or tattoo."""
    validate_record_size(transaction)
    return collect_face_images(_iter_face_images(transaction))


def is_nist_xml(data: bytes) -> bool:
    """Return whether `data` is XML that contains the face element of ANSI/NIST-ITL."""
    return is_xml_with_element(data, "FaceImage")


def extract_nist_xml_images(data: bytes) -> list[bytes]:
    """Return the face images in the XML transaction `data`."""
    # An element's image is searched among all its descendants, so nested elements must be bounded.
    faces = islice(parse_xml_record(data).iterfind(".//{*}FaceImage"), _MAX_RECORDS)
    return collect_face_images(filter(None, map(_read_xml_face, faces)))


def _iter_face_images(transaction: bytes) -> Iterator[bytes]:
    """Walk the records by their lengths, so that no other record's content can affect an image record."""
    offset = 0
    for _ in range(_MAX_RECORDS):
        length_field = _LENGTH_FIELD.match(transaction, offset)
        if length_field is None:
            end = offset + int.from_bytes(transaction[offset : offset + _BINARY_LENGTH_BYTES])
        else:
            end = offset + int(length_field["length"])
        if not offset < end <= len(transaction):
            if _LENGTH_FIELD.search(transaction, offset):
                raise make_record_error(f"the ANSI/NIST-ITL record at byte {offset:,} is incomplete")
            return  # Only padding, a line break or an incomplete binary record remains.
        is_image_record = length_field is not None and int(length_field["record_type"]) == _IMAGE_RECORD_TYPE
        if is_image_record and (image := _read_face_record(transaction[offset:end])):
            yield image
        offset = end


def _read_face_record(record: bytes) -> bytes | None:
    image_tag = _IMAGE_FIELD_TAG.search(record)
    if image_tag is None:
        return None
    fields = {}
    for mnemonic, number in _FIELD_NUMBERS.items():
        field = re.search(rb"\x1d10\.0*%d:([^\x1d]*)" % number, record[: image_tag.start()])
        fields[mnemonic] = field[1].decode("ascii", "replace").strip().upper() if field else ""
    if fields["IMT"] != "FACE":
        return None
    image = record[image_tag.end() :].removesuffix(b"\x1c")
    if fields["CGA"] == "NONE":
        return _wrap_raw_pixels(image, fields["HLL"], fields["VLL"], fields["CSP"])
    return image


def _read_xml_face(face: Element) -> bytes | None:
    def get_text(name: str) -> str:
        return face.findtext(f".//{{*}}{name}", "").strip()

    image = decode_base64((get_text("BinaryBase64Object") or get_text("Base64BinaryObject")).encode())
    if image and {get_text("ImageCompressionAlgorithmCode"), get_text("ImageCompressionAlgorithmText")} & {"0", "NONE"}:
        width = get_text("ImageHorizontalLineLengthPixelQuantity")
        height = get_text("ImageVerticalLineLengthPixelQuantity")
        return _wrap_raw_pixels(image, width, height, get_text("ImageColorSpaceCode"))
    return image


def _wrap_raw_pixels(pixels: bytes, width: str, height: str, colour_space: str) -> bytes:
    """Return the uncompressed grey or interleaved RGB `pixels` as a Netpbm file."""
    if "YCC" in colour_space:
        raise make_record_error("its uncompressed image is in the YCC colour space")
    if re.fullmatch(r"[0-9]{1,9} [0-9]{1,9}", f"{width} {height}"):
        for pixel_bytes, (magic_number, max_value) in _NETPBM_HEADER_BY_PIXEL_BYTES.items():
            if len(pixels) == int(width) * int(height) * pixel_bytes:
                return f"{magic_number} {width} {height} {max_value}\n".encode() + pixels
    raise make_record_error(f"its uncompressed image has {len(pixels):,} bytes, which does not match its dimensions")
