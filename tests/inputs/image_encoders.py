"""Encoders for each supported variant of each image format. Every output must decode to the input image."""

import io
import struct
import zlib
from collections.abc import Callable

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps

from tests.inputs.record_builders import RECORD_BUILDERS

Encoder = Callable[[Image.Image], bytes]


def encode_image(image: Image.Image, image_format: str = "PNG", **options) -> bytes:
    buffer = io.BytesIO()
    if image_format in ("JPEG", "MPO", "WEBP", "AVIF"):
        options.setdefault("quality", 95)
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_heic(image: Image.Image, **options) -> bytes:
    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, quality=80, enc_params={"preset": "ultrafast"}, **options)
    return buffer.getvalue()


def to_16_bit_samples(image: Image.Image, bits: int) -> np.ndarray:
    """Return the pixels of `image` scaled to a depth of `bits`."""
    return (np.asarray(image) / 255 * (2**bits - 1)).round().astype(np.uint16)


def make_16_bit_encoder(suffix: str, bits: int) -> Encoder:
    parameters = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == ".jp2" else []
    return lambda image: cv2.imencode(suffix, to_16_bit_samples(image, bits)[..., ::-1], parameters)[1].tobytes()


def make_orientation_exif(value: int) -> Image.Exif:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif


def make_rotated_encoder(image_format: str, value: int) -> Encoder:
    """Return an encoder that stores the image transposed, so that the EXIF orientation `value` makes it upright."""
    inverse_value = {6: 8, 8: 6}.get(value, value)  # Every other orientation is its own inverse.

    def encode(image: Image.Image) -> bytes:
        inverse = Image.open(io.BytesIO(encode_image(image, exif=make_orientation_exif(inverse_value))))
        stored = Image.fromarray(np.asarray(ImageOps.exif_transpose(inverse)))
        if image_format == "HEIC":
            return encode_heic(stored, exif=make_orientation_exif(value).tobytes())
        return encode_image(stored, image_format, exif=make_orientation_exif(value))

    return encode


def make_swapped_profile_encoder(image_format: str) -> Encoder:
    """Return an encoder that swaps red and blue in both the pixels and the ICC profile, which must be applied."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    return lambda image: encode_image(Image.merge("RGB", image.split()[::-1]), image_format, icc_profile=swapped)


def encode_tiff_with_preview(image: Image.Image) -> bytes:
    preview = Image.new("RGB", (16, 16), "red")
    data = encode_image(preview, "TIFF", save_all=True, append_images=[image], tiffinfo={254: 1})
    # Clear the preview flag (tag 254, NewSubfileType) of the last page.
    before, _, after = data.rpartition(struct.pack("<HHII", 254, 4, 1, 1))
    return before + struct.pack("<HHII", 254, 4, 1, 0) + after


def make_png_with_declared_size(width: int, height: int) -> bytes:
    data = encode_image(Image.new("RGB", (8, 8)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def encode_jpeg_with_stray_bytes(image: Image.Image) -> bytes:
    data = encode_image(image, "JPEG")
    return data[:20] + b"ab" + data[20:] + b"a trailer"


COLOUR_ENCODERS: dict[str, Encoder] = {
    **{
        image_format.lower(): lambda image, image_format=image_format: encode_image(image, image_format)
        for image_format in ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
    },
    "jpeg-progressive": lambda image: encode_image(image, "JPEG", progressive=True),
    "jpeg-stray-bytes": encode_jpeg_with_stray_bytes,
    "jpeg-broken-exif": lambda image: encode_image(image, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\xff"),
    "jpeg-broken-profile": lambda image: encode_image(image, "JPEG", icc_profile=b"not a profile"),
    "jpeg-cmyk": lambda image: encode_image(image.convert("CMYK"), "JPEG"),
    "jpeg-profile": make_swapped_profile_encoder("JPEG"),
    "mpo": lambda image: encode_image(image, "MPO", save_all=True, append_images=[ImageOps.invert(image)]),
    "jp2": lambda image: encode_image(image, "JPEG2000"),
    "j2k": lambda image: encode_image(image, "JPEG2000", no_jp2=True),
    "jp2-16-bits": make_16_bit_encoder(".jp2", 16),
    "heic": encode_heic,
    "avif": lambda image: encode_image(image, "AVIF", speed=10),
    "gif": lambda image: encode_image(image, "GIF"),
    "ppm": lambda image: encode_image(image, "PPM"),
    "png-palette": lambda image: encode_image(image.quantize(256)),
    "png-alpha": lambda image: encode_image(image.convert("RGBA")),
    "png-profile": make_swapped_profile_encoder("PNG"),
    "png-16-bits": make_16_bit_encoder(".png", 16),
    "png-12-in-16-bits": make_16_bit_encoder(".png", 12),
    "tiff-lzw": lambda image: encode_image(image, "TIFF", compression="tiff_lzw"),
    "tiff-cmyk": lambda image: encode_image(image.convert("CMYK"), "TIFF"),
    "tiff-lab": lambda image: encode_image(image.convert("LAB"), "TIFF"),
    "tiff-16-bits": make_16_bit_encoder(".tiff", 16),
    "tiff-12-in-16-bits": make_16_bit_encoder(".tiff", 12),
    "tiff-preview-first": encode_tiff_with_preview,
    "tiff-page-twice": lambda image: encode_image(image, "TIFF", save_all=True, append_images=[image]),
    **{f"jpeg-exif-{value}": make_rotated_encoder("JPEG", value) for value in range(2, 9)},
    **{
        f"{image_format.lower()}-exif-6": make_rotated_encoder(image_format, 6)
        for image_format in ("PNG", "TIFF", "WEBP", "HEIC")
    },
    **{
        name: lambda image, build_record=build_record: build_record(encode_image(image, "JPEG"))
        for name, build_record in RECORD_BUILDERS.items()
    },
    "dg2-jp2-padded": lambda image: RECORD_BUILDERS["dg2-19794-5"](encode_image(image, "JPEG2000")) + bytes(100),
}

_GREY_IMAGE_ENCODERS: dict[str, Encoder] = {
    "jpeg-grey": lambda grey: encode_image(grey, "JPEG"),
    "png-grey-alpha": lambda grey: encode_image(grey.convert("LA")),
    "pgm": lambda grey: encode_image(grey, "PPM"),
    "pgm-12-bits": lambda grey: (
        b"P5\n# scanner\n%d %d\n4095\n" % grey.size + to_16_bit_samples(grey, 12).astype(">u2").tobytes()
    ),
    "png-grey-16-bits": lambda grey: encode_image(Image.fromarray(to_16_bit_samples(grey, 16))),
    "jp2-grey-16-bits": lambda grey: encode_image(Image.fromarray(to_16_bit_samples(grey, 16)), "JPEG2000"),
    "tiff-grey-12-in-16-bits": lambda grey: encode_image(Image.fromarray(to_16_bit_samples(grey, 12)), "TIFF"),
    "tiff-white-is-zero": lambda grey: encode_image(
        Image.fromarray(65535 - to_16_bit_samples(grey, 16)), "TIFF", tiffinfo={262: 0}
    ),
    "tiff-float": lambda grey: encode_image(Image.fromarray(np.asarray(grey, np.float32) / 255), "TIFF"),
}
GREY_ENCODERS: dict[str, Encoder] = {
    name: lambda image, encode=encode: encode(image.convert("L")) for name, encode in _GREY_IMAGE_ENCODERS.items()
}
