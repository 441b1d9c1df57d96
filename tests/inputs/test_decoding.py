import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from demorphctl.errors import InfrastructureError, Reason, UnusablePhotoError
from demorphctl.inputs import limits
from demorphctl.inputs.decoding import decode_image, decode_image_with_scale, read_image
from demorphctl.inputs.generated_images import encode_generated_image
from tests.inputs.image_encoders import COLOUR_ENCODERS, GREY_ENCODERS, encode_image, make_png_with_declared_size
from tests.inputs.record_builders import RECORD_BUILDERS

pytestmark = pytest.mark.filterwarnings(r"ignore:::PIL\.")  # pytest resets the package's own warning filter.

# Smooth, to survive lossy formats; asymmetric, to reveal any rotation or channel swap; and partly white.
_y, _x = np.mgrid[0:1:96j, 0:1:72j]
PIXELS = (np.dstack([0.3 + _x, 0.1 + 1.2 * _y, 1.4 * _x * _y]).clip(0, 1) * 255).astype(np.uint8)
IMAGE = Image.fromarray(PIXELS)
BASIC_ENCODER_NAMES = [
    "jpeg",
    "jpeg-progressive",
    "png",
    "tiff",
    "tiff-lzw",
    "bmp",
    "webp",
    "jp2",
    "j2k",
    "heic",
    "avif",
    "ppm",
    "gif",
]


def get_error_reason(data: bytes) -> Reason:
    with pytest.raises(UnusablePhotoError) as raised:
        decode_image(data)
    return raised.value.reason


@pytest.mark.parametrize("name", COLOUR_ENCODERS | GREY_ENCODERS)
def test_every_encoding_decodes_to_the_source_image(name):
    expected = np.asarray(IMAGE.convert("L").convert("RGB")) if name in GREY_ENCODERS else PIXELS
    pixels, scale = decode_image_with_scale((COLOUR_ENCODERS | GREY_ENCODERS)[name](IMAGE))
    assert pixels.shape == expected.shape
    assert pixels.dtype == np.uint8
    assert scale == 1
    assert pixels.flags.writeable
    assert pixels.flags.c_contiguous
    assert np.abs(pixels.astype(int) - expected).mean() < 4


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "TIFF", "GIF"])
def test_transparent_pixels_become_white(image_format):
    image = IMAGE.convert("RGBA")
    image.paste((255, 0, 0, 0), (0, 0, 72, 32))
    assert (decode_image(encode_image(image, image_format))[:32] == 255).all()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_large_image_is_reduced_by_the_returned_scale(image_format):
    pixels, scale = decode_image_with_scale(encode_image(IMAGE.resize((300, 6400)), image_format))
    assert (pixels.shape, scale) == ((3200, 150, 3), 2)


@pytest.mark.parametrize("image_format", ["TIFF", "PNG", "WEBP", "DG2"])
def test_pages_are_combined_in_a_grid_of_equal_cells(image_format):
    second_page = ImageOps.invert(IMAGE)
    if image_format == "DG2":
        data = RECORD_BUILDERS["dg2-39794-5"](encode_image(IMAGE), encode_image(second_page.reduce(2)))
    else:
        data = encode_image(
            IMAGE,
            image_format,
            save_all=True,
            append_images=[second_page.reduce(2) if image_format == "TIFF" else second_page],
        )
    assert np.abs(decode_image(data).astype(int) - np.hstack([PIXELS, np.asarray(second_page)])).mean() < 4


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("name", [*BASIC_ENCODER_NAMES, *RECORD_BUILDERS])
def test_file_prefix_is_reported_as_truncated(name, fraction):
    data = COLOUR_ENCODERS[name](IMAGE)
    assert get_error_reason(data[: int(len(data) * fraction)]) is Reason.TRUNCATED_IMAGE


def test_jpeg_with_zero_filled_end_is_reported_as_truncated():
    data = encode_image(IMAGE, "JPEG")
    assert get_error_reason(data[:-500] + bytes(500)) is Reason.TRUNCATED_IMAGE


@pytest.mark.parametrize("name", ["jpeg", "jpeg-progressive", "png"])
def test_file_with_missing_interior_bytes_is_reported_as_corrupt(name):
    data = COLOUR_ENCODERS[name](IMAGE)
    assert get_error_reason(data[:-160] + data[-40:]) is Reason.CORRUPT_IMAGE


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", Reason.EMPTY_FILE),
        (b"%PDF-1.7\n", Reason.TRUNCATED_IMAGE),
        (b"<html>404</html>", Reason.NOT_AN_IMAGE),
        (b"user,file\n", Reason.NOT_AN_IMAGE),
        (b"BMW owners and their cars, a list", Reason.NOT_AN_IMAGE),
        (bytes(5000), Reason.NOT_AN_IMAGE),
        (RECORD_BUILDERS["dg2-19794-5"](b"no image at all"), Reason.BAD_FACE_RECORD),
        (make_png_with_declared_size(13_000, 12_000), Reason.TOO_MANY_PIXELS),
        (make_png_with_declared_size(60_000, 60_000), Reason.TOO_MANY_PIXELS),
        (make_png_with_declared_size(1, 70_000), Reason.TOO_MANY_PIXELS),
        (
            encode_image(IMAGE, "TIFF", save_all=True, append_images=[IMAGE] * limits.MAX_PAGES),
            Reason.TOO_MANY_PIXELS,
        ),
        (RECORD_BUILDERS["39794-5"](*[encode_image(IMAGE)] * (limits.MAX_PAGES + 1)), Reason.TOO_MANY_PIXELS),
    ],
    ids=lambda value: value if isinstance(value, Reason) else "",
)
def test_invalid_file_raises_the_matching_reason(data, reason):
    assert get_error_reason(data) is reason


VALID_FILES = [
    COLOUR_ENCODERS[name](IMAGE) for name in [*BASIC_ENCODER_NAMES, "tiff-page-twice", "jpeg-profile", "png-exif-6"]
]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(VALID_FILES), st.integers(0, 400), st.binary(min_size=1, max_size=1))
def test_file_with_changed_byte_decodes_or_raises_unusable_photo_error(data, offset, byte):
    try:
        pixels = decode_image(data[:offset] + byte + data[offset + 1 :])
    except UnusablePhotoError as error:
        assert error.detail.endswith(".")
    else:
        assert pixels.dtype == np.uint8
        assert pixels.shape[2] == 3


def test_generated_image_is_rejected_even_after_format_conversion():
    data = encode_generated_image(PIXELS)
    assert data == encode_generated_image(PIXELS)
    image = Image.open(io.BytesIO(data))
    assert b"trainedAlgorithmicMedia" in image.info["xmp"]
    assert (
        get_error_reason(data)
        is get_error_reason(encode_image(image, "PNG", exif=image.getexif()))
        is Reason.GENERATED_IMAGE
    )
    assert decode_image(data, allow_generated=True).shape == PIXELS.shape


def test_special_missing_or_oversized_file_is_rejected_before_reading(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", limits.MAX_FILE_BYTES + 1)
    for name, reason in [("pipe", "unreadable_file"), ("missing", "unreadable_file"), ("huge", "file_too_large")]:
        with pytest.raises(UnusablePhotoError) as raised:
            read_image(tmp_path / name)
        assert raised.value.reason == reason


def test_io_error_raises_infrastructure_error(tmp_path, monkeypatch):
    def raise_io_error(path):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    IMAGE.save(tmp_path / "a.png")
    monkeypatch.setattr(Path, "read_bytes", raise_io_error)
    with pytest.raises(InfrastructureError):
        read_image(tmp_path / "a.png")


LOW_MEMORY_SCRIPT = """
import pathlib, resource, sys, psutil
from PIL import Image
from demorphctl.inputs.decoding import read_image
Image.init()
for spare_mib in (4, 16, 32, 48):
    limit = psutil.Process().memory_info().vms + spare_mib * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    for path in sys.argv[1:]:
        try:
            read_image(pathlib.Path(path))
        except Exception as error:
            print(type(error).__name__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_memory_exhaustion_raises_infrastructure_error(tmp_path):
    large_image = Image.new("RGB", (2500, 2500), "tan")
    for name in ("jpeg-progressive", "png", "webp", "tiff-lzw", "jp2"):
        (tmp_path / name).write_bytes(COLOUR_ENCODERS[name](large_image))
    process = subprocess.run(
        [sys.executable, "-c", LOW_MEMORY_SCRIPT, *tmp_path.iterdir()], capture_output=True, text=True
    )
    assert set(process.stdout.split()) == {"InfrastructureError"}, process.stderr


def test_real_files_are_decoded(external_data_directory):
    decoded = {path.name: read_image(path) for path in (external_data_directory / "data/formats").iterdir()}
    for name in ("DG2_Silver_Dataset_All_Fields.dat", "ICAO_39794_5_AP_MandFields.dat"):
        assert np.array_equal(decoded[name], decoded["ICAO_39794_5_AP_Face.jpg"])
    for name in ("hopper.jpg", "hopper.webp", "hopper_lzw.tif", "hopper_16bit.pgm", "hopper_gray.jpg"):
        assert np.corrcoef(decoded[name][..., 1].ravel(), decoded["hopper.bmp"][..., 1].ravel())[0, 1] > 0.95
    assert decoded["bsi2008_Datagroup2.bin"].shape == (531, 413, 3)
    assert decoded["ISO19794_Test1_Data.bin"].shape == (70, 148, 3)
