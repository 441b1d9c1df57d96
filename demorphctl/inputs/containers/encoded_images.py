"""Extraction of images from text files: base64, data URIs and the XML encoding of ISO/IEC 39794-5."""

import base64
import binascii
import codecs
import re
import string
from xml.etree import ElementTree

from demorphctl.inputs.containers.face_records import collect_face_images, make_record_error, validate_record_size
from demorphctl.inputs.limits import MAX_XML_TAGS

_BASE64_FILE = re.compile(rb"""\s*["']?(?:data:[^,]{0,200};base64,)?(?P<payload>[\w+/\s-]{64,}+)[=\s]*+["']?\s*+""")
_XML_IMAGE_TAG = "representationData2D"


def is_base64_file(data: bytes) -> bool:
    """Return whether `data` is one base64 string or data URI, optionally in quotes."""
    return _BASE64_FILE.fullmatch(_convert_to_utf8(data)) is not None


def extract_base64_file(data: bytes) -> list[bytes]:
    """Return the single file that is encoded in `data`, which must satisfy `is_base64_file`."""
    match = _BASE64_FILE.fullmatch(_convert_to_utf8(data))
    assert match is not None
    return [decode_base64(match["payload"])]


def is_xml_face_record(data: bytes) -> bool:
    """Return whether `data` is XML that contains the image element of ISO/IEC 39794-5."""
    return is_xml_with_element(data, _XML_IMAGE_TAG)


def extract_xml_images(data: bytes) -> list[bytes]:
    """Return the encoded images in the XML face record `data`."""
    elements = parse_xml_record(data).iter()
    texts = (element.text for element in elements if element.tag.rpartition("}")[2] == _XML_IMAGE_TAG)
    return collect_face_images(decode_base64(text.encode()) for text in texts if text)


def is_xml_with_element(data: bytes, name: str) -> bool:
    """Return whether `data` starts like XML and mentions the element `name`."""
    document = _convert_to_utf8(data)
    return document[:100].lstrip().startswith(b"<") and name.encode() in document


def parse_xml_record(data: bytes) -> ElementTree.Element:
    """Return the root element of the XML face record `data`, within the limits on its size."""
    document = _convert_to_utf8(data)
    validate_record_size(document)
    if b"<!DOCTYPE" in document:  # The standards' schemas need none, and entity expansion is unbounded.
        raise make_record_error("it has a DOCTYPE declaration")
    if document.count(b"<") > MAX_XML_TAGS:
        raise make_record_error(f"it has over {MAX_XML_TAGS:,} XML tags")
    try:
        return ElementTree.fromstring(document.lstrip(), ElementTree.XMLParser(encoding="latin-1"))
    except ElementTree.ParseError as error:
        raise make_record_error("it is not well-formed XML") from error


def _convert_to_utf8(data: bytes) -> bytes:
    """Return `data` without a byte-order mark, transcoded if it is UTF-16, which PowerShell writes."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def decode_base64(text: bytes) -> bytes:
    """Decode standard or URL-safe base64, tolerating whitespace, missing padding and truncation."""
    characters = text.translate(None, string.whitespace.encode()).rstrip(b"=")
    if len(characters) % 4 == 1:  # A single trailing character encodes less than one byte.
        characters = characters[:-1]
    try:
        return base64.b64decode(characters + b"==", altchars=b"-_")
    except binascii.Error as error:
        raise make_record_error("its image is not valid base64") from error
