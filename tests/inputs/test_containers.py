"""Containers and files with framing errors decode to their image, or raise an error with the matching reason."""

import base64
import io
import unicodedata
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from demorphctl.errors import UnusablePhotoError
from demorphctl.inputs.containers import zip_archives
from demorphctl.inputs.decoding import decode_image
from demorphctl.inputs.generated_images import encode_generated_image
from tests import sample
from tests.inputs.container_encoders import (
    CONTAINER_ENCODERS,
    SHEET_ENCODERS,
    build_deflate64_zip,
    build_email,
    build_face_transaction,
    build_nist_transaction,
    build_xml_record,
    build_zip,
    encode_jpeg,
)
from tests.inputs.image_encoders import encode_image
from tests.photos import MORPH_PATH

PHOTO = Image.fromarray(np.asarray(Image.open(MORPH_PATH))[:, 20:])
DETERMINISTIC = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.mark.parametrize("encoder_name", CONTAINER_ENCODERS)
def test_every_container_decodes_to_the_source_image(encoder_name):
    pixels = decode_image(CONTAINER_ENCODERS[encoder_name](PHOTO))
    assert pixels.shape == np.shape(PHOTO)
    assert np.abs(pixels - np.asarray(PHOTO, int)).mean() < 2


@pytest.mark.parametrize("encoder_name", SHEET_ENCODERS)
def test_face_on_a_sheet_matches_the_source_photo(encoder_name):
    face = (
        sample.load_sample_models().detector.detect_single_face(decode_image(SHEET_ENCODERS[encoder_name](PHOTO))).face
    )
    source_face = sample.load_sample_face(f"flagged/{MORPH_PATH.name}")
    assert sample.compute_embedding(face) @ sample.compute_embedding(source_face) > 0.99


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (encode_jpeg(PHOTO)[:-40], "truncated_image"),
        (encode_jpeg(PHOTO.convert("CMYK"))[:-400], "truncated_image"),
        (encode_image(PHOTO, "PDF")[:2000], "truncated_image"),
        (base64.b64encode(encode_jpeg(PHOTO))[:4001], "truncated_image"),
        (base64.b64encode(encode_generated_image(np.asarray(PHOTO))), "generated_image"),
        (
            b"Plain words that happen to use only the letters of base sixty four and go on for long enough",
            "not_an_image",
        ),
        (build_zip({"a.jpg": encode_jpeg(PHOTO)})[:-30], "corrupt_image"),
        (build_zip({"a.jpg": encode_jpeg(PHOTO)}, zipfile.ZIP_BZIP2), "unreadable_file"),
        (build_zip({"a": build_zip({"b": build_zip({"c": build_zip({"d": encode_jpeg(PHOTO)})})})}), "not_an_image"),
        (encode_jpeg(PHOTO)[:-40] + b"\xff" * 100, "truncated_image"),
        (bytes(build_email(b"BEGIN:VCARD")), "not_an_image"),
        (bytes(build_email(encode_jpeg(PHOTO)[:-400])), "truncated_image"),
        (CONTAINER_ENCODERS["jpeg-xl"](PHOTO)[:-400], "corrupt_image"),
        (build_face_transaction(bytes(99), [(6, b"10"), (7, b"10"), (11, b"NONE")]), "bad_face_record"),
        (build_nist_transaction(("TATTOO", encode_jpeg(PHOTO))), "bad_face_record"),
        (build_nist_transaction(("FACE", encode_jpeg(PHOTO)))[:-9], "bad_face_record"),
        (build_xml_record(encode_jpeg(PHOTO)).replace(b"?>", b'?><!DOCTYPE a [<!ENTITY b "c">]>'), "bad_face_record"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_container_raises_the_matching_reason(data, reason):
    with pytest.raises(UnusablePhotoError) as raised:
        decode_image(data)
    assert raised.value.reason == reason


@DETERMINISTIC
@given(
    st.sampled_from(sorted(CONTAINER_ENCODERS)), st.floats(0, 1, exclude_max=True), st.binary(max_size=4), st.booleans()
)
def test_corrupted_container_decodes_or_raises_unusable_photo_error(encoder_name, position, noise, is_truncated):
    # That encoder is too slow to run for many examples.
    data = b"x" if encoder_name == "png-much-metadata" else CONTAINER_ENCODERS[encoder_name](PHOTO.resize((64, 64)))
    offset = int(position**3 * len(data))  # The cube favours the headers at the start of the file.
    corrupted = data[:offset] + noise
    if not is_truncated:
        corrupted += data[offset + len(noise) :]
    try:
        assert decode_image(corrupted).shape[2] == 3
    except UnusablePhotoError as error:
        assert error.detail


def test_oversized_archive_is_rejected_before_any_member_is_yielded(monkeypatch):
    monkeypatch.setattr(zip_archives, "MAX_ARCHIVE_BYTES", 1000)
    archive = build_zip({"a": bytes(600), "b": bytes(600)})
    with pytest.raises(UnusablePhotoError, match=r"over the limit of .* uncompressed"):
        next(zip_archives.iter_archive_members(io.BytesIO(archive)))


def test_archive_beyond_max_nesting_depth_yields_an_error_for_that_member_only():
    files = {"a": b"a", "b": b"b"}
    archive = build_zip({"in.zip": build_zip({"deep.zip": build_zip(files), **files}), **files})
    members = dict(zip_archives.iter_archive_members(io.BytesIO(archive)))
    assert members.pop("in.zip/deep.zip").reason == "file_too_large"
    assert members == {"in.zip/a": b"a", "in.zip/b": b"b", **files}


def read_members(archive, encoding="utf-8"):
    return dict(zip_archives.iter_archive_members(io.BytesIO(archive), encoding))


@pytest.mark.parametrize(
    ("name", "raw_name", "encoding"),
    [
        ("Größe été.jpg", unicodedata.normalize("NFD", "Größe été.jpg").encode(), "utf-8"),
        ("Søren São Müller.jpg", "Søren São Müller.jpg".encode("cp850"), "utf-8"),
        ("Dvořák.jpg", "Dvořák.jpg".encode("cp852"), "windows-1250"),
        ("Жуков.jpg", "Жуков.jpg".encode("cp866"), "cp1251"),
        ("Жуков.jpg", "Жуков.jpg".encode("cp866"), "cp866"),
    ],
)
def test_member_name_without_the_utf8_flag_is_decoded(name, raw_name, encoding):
    placeholder = "x" * len(raw_name)
    archive = build_zip({placeholder: b"a", "Łódź.jpg": b"b"}).replace(placeholder.encode(), raw_name)
    assert read_members(archive, encoding) == {name: b"a", "Łódź.jpg": b"b"}


def test_directory_entries_and_package_metadata_are_not_members():
    dos_directory = zipfile.ZipInfo("dos")
    dos_directory.external_attr = 0x10
    unix_directory = zipfile.ZipInfo("unix")
    unix_directory.external_attr = 0o040755 << 16
    directories = dict.fromkeys([dos_directory, unix_directory, "windows\\", "unmarked"], b"")
    ignored_names = ["in\\Thumbs.db", "__MACOSX\\a.jpg", "[Content_Types].xml", "_rels/.rels", "META-INF/MANIFEST.MF"]
    files = {"unmarked/a.jpg": b"a", "empty.jpg": b""}
    archive = build_zip(directories | dict.fromkeys(ignored_names, b"x") | files)
    assert zip_archives.is_batch_archive(io.BytesIO(archive))
    assert read_members(archive).keys() == files.keys()


def test_deflate64_member_is_verified_against_its_declared_size():
    block = np.random.default_rng(0).bytes(40_000)  # Its repetition is beyond the window of Deflate.
    archive = build_deflate64_zip({"a": block * 2, "b": bytes(1_000_003)})
    members = read_members(archive.replace((1_000_003).to_bytes(4, "little"), (10).to_bytes(4, "little")))
    assert members["a"] == block * 2
    assert members["b"].reason == "corrupt_image"


def test_uncompressed_grey_face_is_decoded():
    grey = PHOTO.convert("L")
    fields = [(6, b"%d" % grey.width), (7, b"%d" % grey.height), (11, b"NONE"), (12, b"GRAY")]
    assert np.array_equal(decode_image(build_face_transaction(grey.tobytes(), fields))[..., 0], grey)
