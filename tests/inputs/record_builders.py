"""Builders of binary face records, written independently of the parsers that they test."""

import struct

from asn1crypto.parser import emit

# ASN.1 tag classes and encodings, as `emit` takes them.
UNIVERSAL = 0
APPLICATION = 1
CONTEXT = 2
PRIMITIVE = 0
CONSTRUCTED = 1


def build_iso_19794_2005(*images: bytes, landmark_count: int = 2) -> bytes:
    blocks = b""
    for image in images:
        body = struct.pack(">H14x", landmark_count) + b"\x01" * 8 * landmark_count
        body += struct.pack(">BBHH6x", 1, 0, 0, 0) + image
        blocks += struct.pack(">I", 4 + len(body)) + body
    return b"FAC\x00010\x00" + struct.pack(">IH", 14 + len(blocks), len(images)) + blocks


def build_iso_19794_2011(*images: bytes, landmark_count: int = 2, score_count: int = 1) -> bytes:
    blocks = b""
    for image in images:
        body = struct.pack(">H5BHBHHB", 2024, 1, 5, 11, 23, 45, 0, 0, 0, 0, score_count) + b"\x28" * 5 * score_count
        body += struct.pack(">H15x", landmark_count) + b"\x01" * 8 * landmark_count
        body += struct.pack(">11xI", len(image)) + image
        blocks += struct.pack(">I", 4 + len(body)) + body
    return b"FAC\x00030\x00" + struct.pack(">IH3x", 17 + len(blocks), len(images)) + blocks


def _build_constructed(tag: int, *children: bytes) -> bytes:
    return emit(CONTEXT, CONSTRUCTED, tag, b"".join(children))


def _build_primitive(tag: int, contents: bytes) -> bytes:
    return emit(CONTEXT, PRIMITIVE, tag, contents)


def build_iso_39794(*images: bytes) -> bytes:
    version = _build_constructed(0, _build_primitive(0, b"\x03"), _build_primitive(1, b"\x07\xe3"))
    image_information = _build_constructed(1, _build_constructed(0, _build_primitive(0, b"\x02")))
    blocks = []
    for image in images:
        image_block = _build_constructed(0, _build_primitive(0, image), image_information)
        representation = _build_constructed(1, _build_constructed(0, image_block))
        blocks.append(emit(UNIVERSAL, CONSTRUCTED, 16, _build_primitive(0, b"\x00") + representation))
    return emit(APPLICATION, CONSTRUCTED, 5, version + _build_constructed(1, *blocks))


def build_dg2(*records: bytes) -> bytes:
    """Return a DG2 file with one template for each of `records`."""
    header = _build_constructed(1, _build_primitive(7, b"\x01\x01"), _build_primitive(8, b"\x00\x08"))
    templates = []
    for record in records:
        if record.startswith(b"FAC"):
            block = emit(APPLICATION, PRIMITIVE, 46, record)
        else:
            block = emit(APPLICATION, CONSTRUCTED, 46, _build_constructed(1, record))
        templates.append(header + block)
    return _wrap_templates(templates)


def build_bare_image_dg2(image: bytes) -> bytes:
    """Return a DG2 file whose data block is `image` and not a face record."""
    return _wrap_templates([_build_constructed(1) + emit(APPLICATION, PRIMITIVE, 46, image)])


def _wrap_templates(templates: list[bytes]) -> bytes:
    group = emit(UNIVERSAL, PRIMITIVE, 2, bytes([len(templates)]))
    group += b"".join(emit(APPLICATION, CONSTRUCTED, 96, template) for template in templates)
    return emit(APPLICATION, CONSTRUCTED, 21, emit(APPLICATION, CONSTRUCTED, 97, group))


RECORD_BUILDERS = {
    "19794-5-2005": build_iso_19794_2005,
    "19794-5-2011": build_iso_19794_2011,
    "39794-5": build_iso_39794,
    "dg2-19794-5": lambda *images: build_dg2(build_iso_19794_2005(*images)),
    "dg2-39794-5": lambda *images: build_dg2(build_iso_39794(*images)),
    "dg2-template-each": lambda *images: build_dg2(*map(build_iso_19794_2011, images)),
}
