"""Repair of JPEG and PNG framing errors that lose no pixel data, but make a decoder reject the file."""

import re
import zlib
from collections.abc import Iterator

import simplejpeg

from demorphctl.inputs.limits import MAX_PIXELS

END_OF_IMAGE = b"\xff\xd9"
START_OF_SCAN = b"\xff\xda"

_START_OF_FRAME_CODES = (0xC0, 0xC1, 0xC2)
_START_OF_SCAN_CODE = START_OF_SCAN[1]
_FRAME_HEIGHT_OFFSET = 5
_PADDING_BYTES = b"\x00\xff\x1a \r\n"
_MAX_AMBIGUOUS_BYTES = 2  # The last bytes of the scan may have the same values as padding.
# A sheet-fed scanner writes the height in a DNL segment, because it is unknown when the frame header is written.
_DNL_SEGMENT = re.compile(rb"\xff\xdc\x00\x04(?P<height>..)(?:\xff\xd9|\xff\xda|\xff\xc4|$)", re.DOTALL)

_PNG_SIGNATURE_BYTES = 8
_PNG_CHUNK_OVERHEAD_BYTES = 12  # Length, type and CRC.
_PNG_TEXT_CHUNK_TYPES = (b"tEXt", b"zTXt", b"iTXt")


def repair_jpeg(jpeg: bytes) -> bytes:
    """Return `jpeg` with the height of its DNL segment in the frame header, and with an end-of-image marker."""
    return _append_end_marker(_apply_dnl_height(jpeg))


def repair_png(png: bytes) -> bytes:
    """Return `png` without text chunks, whose size Pillow limits, and without ancillary chunks that fail their CRC."""
    parts = [png[:_PNG_SIGNATURE_BYTES]]
    offset = _PNG_SIGNATURE_BYTES
    while offset + _PNG_CHUNK_OVERHEAD_BYTES <= len(png):
        end = offset + _PNG_CHUNK_OVERHEAD_BYTES + int.from_bytes(png[offset : offset + 4])
        chunk_type = png[offset + 4 : offset + 8]
        if end > len(png) or chunk_type == b"IEND":
            break
        chunk = png[offset:end]
        is_critical = not chunk_type[:1].islower()
        if is_critical or (chunk_type not in _PNG_TEXT_CHUNK_TYPES and _has_valid_crc(chunk)):
            parts.append(chunk)
        offset = end
    parts.append(png[offset:])
    return b"".join(parts)


def _has_valid_crc(chunk: bytes) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])


def _iter_segments(jpeg: bytes) -> Iterator[tuple[int, int]]:
    """Yield the marker code and offset of each segment up to the first scan, skipping embedded thumbnails."""
    offset = 2
    while offset + 4 <= len(jpeg) and jpeg[offset] == 0xFF:
        code = jpeg[offset + 1]
        yield code, offset
        if code == _START_OF_SCAN_CODE:
            return
        if code == 0xFF:  # A fill byte.
            offset += 1
        else:
            offset += 2 + int.from_bytes(jpeg[offset + 2 : offset + 4])


def _apply_dnl_height(jpeg: bytes) -> bytes:
    offsets = dict(_iter_segments(jpeg))
    frame_offset = next((offsets[code] for code in _START_OF_FRAME_CODES if code in offsets), None)
    scan_offset = offsets.get(_START_OF_SCAN_CODE)
    if frame_offset is None or scan_offset is None:
        return jpeg
    dnl_segment = _DNL_SEGMENT.search(jpeg, scan_offset)
    # A DNL segment after an end-of-image marker belongs to a later image.
    if dnl_segment is None or END_OF_IMAGE in jpeg[scan_offset : dnl_segment.start()]:
        return jpeg
    height_offset = frame_offset + _FRAME_HEIGHT_OFFSET
    return jpeg[:height_offset] + dnl_segment["height"] + jpeg[height_offset + 2 :]


def _append_end_marker(jpeg: bytes) -> bytes:
    """Replace any padding with a missing end-of-image marker, but only if the result decodes without missing data."""
    if jpeg.rfind(START_OF_SCAN) < jpeg.rfind(END_OF_IMAGE):
        return jpeg
    unpadded_size = len(jpeg.rstrip(_PADDING_BYTES + jpeg[-1:]))
    for size in (*range(unpadded_size, unpadded_size + _MAX_AMBIGUOUS_BYTES + 1), len(jpeg)):
        repaired = jpeg[:size] + END_OF_IMAGE
        if _is_complete_jpeg(repaired):
            return repaired
    return jpeg


def _is_complete_jpeg(jpeg: bytes) -> bool:
    try:
        height, width, colour_space, _ = simplejpeg.decode_jpeg_header(jpeg)
        if height * width > MAX_PIXELS:
            return False
        output_colour_space = "CMYK" if colour_space in ("CMYK", "YCCK") else "GRAY"
        simplejpeg.decode_jpeg(jpeg, output_colour_space, min_height=1, min_width=1)
    except ValueError, KeyError:
        return False
    return True
