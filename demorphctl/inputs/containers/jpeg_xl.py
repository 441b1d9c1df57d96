"""Lossless conversion of JPEG XL, which Pillow does not decode, to PNG."""

from collections.abc import Iterator

from demorphctl.errors import Reason, UnusablePhotoError
from demorphctl.inputs.isolation import run_isolated, set_memory_limit
from demorphctl.inputs.limits import MIB

_SIGNATURES = (b"\xff\x0a", b"\x00\x00\x00\x0cJXL \r\n\x87\n")  # A bare codestream, and the container.
_DECODER_EXTRA_BYTES = 256 * MIB


def is_jpeg_xl(data: bytes) -> bool:
    """Return whether `data` starts with a JPEG XL signature."""
    return data.startswith(_SIGNATURES)


def convert_jpeg_xl(data: bytes) -> list[bytes]:
    """Return the first frame of `data` as an upright PNG. The decoder does not report the size before it allocates."""
    limit_error = UnusablePhotoError(
        Reason.TOO_MANY_PIXELS, "The JPEG XL image is over the memory or time limit for decoding; save a smaller copy."
    )
    return run_isolated(_iter_png_frames, data, limit_error=limit_error)


def _iter_png_frames(data: bytes) -> Iterator[bytes]:
    import imagecodecs

    set_memory_limit(_DECODER_EXTRA_BYTES)
    try:
        samples = imagecodecs.jpegxl_decode(data, index=0, numthreads=1)
        if samples.dtype.kind == "f":
            samples = (samples.clip(0, 1) * 255).round().astype("uint8")
        png = bytes(imagecodecs.png_encode(samples, level=1))
    except (RuntimeError, ValueError, IndexError) as error:
        raise UnusablePhotoError(Reason.CORRUPT_IMAGE, "The JPEG XL file is damaged, or ends too early.") from error
    yield png
