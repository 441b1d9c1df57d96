"""The table of supported image formats. To support another that Pillow decodes, add an entry to `IMAGE_FORMATS`."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

from PIL import TiffImagePlugin as Tiff

from demorphctl.errors import Reason, UnusablePhotoError
from demorphctl.inputs.limits import MAX_PAGES
from demorphctl.inputs.raster.framing_repairs import END_OF_IMAGE, START_OF_SCAN, repair_jpeg, repair_png

_JPEG2000_START_OF_TILE = b"\xff\x90"
_MAX_TOP_LEVEL_BOXES = 64


@dataclass(frozen=True)
class ImageFormat:
    """An image format that Pillow decodes."""

    name: str
    pillow_plugin: str
    signature: bytes
    """A regular expression that matches the start of a file."""
    is_truncated: Callable[[bytes], bool]
    """Called only after decoding has failed, to choose between `truncated_image` and `corrupt_image`."""
    repair: Callable[[bytes], bytes] | None = None
    """Applied to the file's content before decoding."""
    register_plugin: Callable[[], None] | None = None
    """Called before decoding, if `pillow_plugin` is not part of Pillow."""


def _is_end_marker_missing(data: bytes, *, after: bytes) -> bool:
    """Return whether no end-of-image marker follows the last occurrence of the marker `after`."""
    return not 0 <= data.rfind(after) < data.rfind(END_OF_IMAGE)


def _is_shorter_than_declared(data: bytes, *, size_offset: int, uncounted_bytes: int = 0) -> bool:
    """Compare `data` with the 32-bit little-endian size at `size_offset`, which excludes `uncounted_bytes`."""
    size_end = size_offset + 4
    declared_size = int.from_bytes(data[size_offset:size_end], "little") + uncounted_bytes
    return len(data) < max(declared_size, size_end)


def _is_bmff_truncated(data: bytes) -> bool:
    """Return whether an ISO base media file lacks its media data, or has a box that extends past its end."""
    offset = 0
    for _ in range(_MAX_TOP_LEVEL_BOXES):
        box_size = int.from_bytes(data[offset : offset + 4])
        if box_size == 1:  # A 64-bit size follows the box type.
            box_size = int.from_bytes(data[offset + 8 : offset + 16])
        if box_size < 8:
            break
        offset += box_size
    return offset > len(data) or b"mdat" not in data


class _OverrunTrackingBuffer(io.BytesIO):
    """A buffer that records whether any read extended past its end."""

    has_overrun = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if size is not None and len(data) < size:
            self.has_overrun = True
        return data


def _is_tiff_truncated(data: bytes) -> bool:
    """Return whether a directory, strip or tile extends past the end of `data`."""
    buffer = _OverrunTrackingBuffer(data)
    with suppress(Exception):  # The file is known to be invalid; only its extent is of interest.
        image = Tiff.TiffImageFile(buffer)
        for page_index in range(MAX_PAGES):
            image.seek(page_index)
            tags = image.tag_v2
            offsets = tags.get(Tiff.STRIPOFFSETS) or tags[Tiff.TILEOFFSETS]
            byte_counts = tags.get(Tiff.STRIPBYTECOUNTS) or tags[Tiff.TILEBYTECOUNTS]
            if any(offset + byte_count > len(data) for offset, byte_count in zip(offsets, byte_counts, strict=False)):
                return True
    return buffer.has_overrun


def _is_netpbm_truncated(data: bytes) -> bool:
    """Return whether `data` is too short for the samples that its header declares."""
    header_fields = re.sub(rb"#[^\r\n]*", b"", data[:1024]).split()[1:4]
    if len(header_fields) < 3:
        return True
    if not all(field.isdigit() for field in header_fields):
        return False
    width, height, max_value = map(int, header_fields)
    magic_number = data[:2]
    channel_count = 3 if magic_number in (b"P3", b"P6") else 1
    if magic_number in (b"P2", b"P3"):  # Samples are decimal text.
        bytes_per_sample = 4
    elif max_value > 255:
        bytes_per_sample = 2
    else:
        bytes_per_sample = 1
    header_size = len(b" ".join(header_fields)) + 4  # With the magic number and two separators.
    return len(data) < header_size + width * height * channel_count * bytes_per_sample


@cache
def _register_heif_plugin() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


IMAGE_FORMATS = (
    ImageFormat(
        "JPEG", "JPEG", rb"\xff\xd8\xff", partial(_is_end_marker_missing, after=START_OF_SCAN), repair=repair_jpeg
    ),
    ImageFormat("PNG", "PNG", rb"\x89PNG\r\n\x1a\n", lambda data: b"IEND" not in data, repair=repair_png),
    ImageFormat("TIFF", "TIFF", rb"II[*+]\x00|MM\x00[*+]", _is_tiff_truncated),
    ImageFormat(
        "BMP",
        "BMP",
        rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00",
        partial(_is_shorter_than_declared, size_offset=2),
    ),
    ImageFormat("WebP", "WEBP", rb"RIFF.{4}WEBP", partial(_is_shorter_than_declared, size_offset=4, uncounted_bytes=8)),
    ImageFormat(
        "JPEG 2000",
        "JPEG2000",
        rb"\x00\x00\x00\x0cjP  |\xff\x4f\xff\x51",
        partial(_is_end_marker_missing, after=_JPEG2000_START_OF_TILE),
    ),
    # The major brands mif1 and msf1 are shared with HEIC, so a compatible brand identifies the codec.
    ImageFormat("AVIF", "AVIF", rb".{4}ftyp(m[is]f1(.{4}){1,8})?avi[fs]", _is_bmff_truncated),
    ImageFormat(
        "HEIC", "HEIF", rb".{4}ftyp(he[iv][cxms]|m[is]f1)", _is_bmff_truncated, register_plugin=_register_heif_plugin
    ),
    ImageFormat("PGM", "PPM", rb"P[1-6]\s+[#\d]", _is_netpbm_truncated),
    ImageFormat("GIF", "GIF", rb"GIF8[79]a", lambda data: not data.endswith(b"\x00;")),
)


def is_image(data: bytes) -> bool:
    """Return whether `data` starts with the signature of an entry of `IMAGE_FORMATS`."""
    return any(re.match(image_format.signature, data, re.DOTALL) for image_format in IMAGE_FORMATS)


def detect_image_format(data: bytes) -> ImageFormat:
    """Return the first entry of `IMAGE_FORMATS` whose signature matches `data`, or raise `UnusablePhotoError`."""
    for image_format in IMAGE_FORMATS:
        if re.match(image_format.signature, data, re.DOTALL):
            return image_format
    names = ", ".join(image_format.name for image_format in IMAGE_FORMATS)
    raise UnusablePhotoError(Reason.NOT_AN_IMAGE, f"The content is not an image ({names}), PDF or face record.")
