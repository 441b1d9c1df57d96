import pytest
from asn1crypto.parser import emit, parse
from hypothesis import given, settings
from hypothesis import strategies as st

from demorphctl.errors import Reason, UnusablePhotoError
from demorphctl.inputs.containers.face_records import extract_record_images, is_face_record
from demorphctl.inputs.limits import MAX_RECORD_BYTES
from tests.inputs.record_builders import (
    RECORD_BUILDERS,
    build_dg2,
    build_iso_19794_2005,
    build_iso_19794_2011,
    build_iso_39794,
)

DETERMINISTIC = settings(derandomize=True, deadline=None)
IMAGE_LISTS = st.lists(st.binary(min_size=1, max_size=300), min_size=1, max_size=4)
BUILDERS = st.sampled_from(list(RECORD_BUILDERS.values()))


def get_error_reason(record: bytes) -> Reason:
    with pytest.raises(UnusablePhotoError) as raised:
        extract_record_images(record)
    return raised.value.reason


@DETERMINISTIC
@given(BUILDERS, IMAGE_LISTS, st.binary(max_size=20))
def test_images_are_extracted_despite_trailing_padding(build_record, images, padding):
    record = build_record(*images) + padding
    assert is_face_record(record)
    assert extract_record_images(record) == images


@DETERMINISTIC
@given(IMAGE_LISTS, st.integers(0, 300), st.integers(0, 255))
def test_landmarks_and_quality_scores_are_skipped(images, landmark_count, score_count):
    assert extract_record_images(build_iso_19794_2005(*images, landmark_count=landmark_count)) == images
    assert (
        extract_record_images(build_iso_19794_2011(*images, landmark_count=landmark_count, score_count=score_count))
        == images
    )


@DETERMINISTIC
@given(BUILDERS, IMAGE_LISTS, st.data())
def test_any_record_prefix_is_reported_as_truncated(build_record, images, data):
    record = build_record(*images)
    assert get_error_reason(record[: data.draw(st.integers(12, len(record) - 1))]) is Reason.TRUNCATED_IMAGE


@settings(DETERMINISTIC, max_examples=400)
@given(BUILDERS, IMAGE_LISTS, st.integers(0, 120), st.binary(max_size=4), st.integers(0, 4))
def test_corrupted_record_yields_substrings_or_raises_a_record_error(
    build_record, images, offset, noise, deleted_count
):
    record = build_record(*images)
    corrupted = record[:offset] + noise + record[offset + deleted_count :]
    try:
        assert all(image in corrupted for image in extract_record_images(corrupted))
    except UnusablePhotoError as error:
        assert error.reason in (Reason.BAD_FACE_RECORD, Reason.TRUNCATED_IMAGE)


def test_file_may_start_at_any_dg2_nesting_level():
    group = parse(build_dg2(build_iso_39794(b"image")))[4]
    template = parse(group)[4][3:]
    block = template[template.index(b"\x7f\x2e") :]
    for element in (group, template, block, parse(block)[4]):
        assert is_face_record(element)
        assert extract_record_images(element) == [b"image"]


def test_indefinite_ber_lengths_are_parsed():
    assert extract_record_images(b"\x75\x80" + parse(build_dg2(build_iso_19794_2005(b"image")))[4] + b"\0\0") == [
        b"image"
    ]


@pytest.mark.parametrize(
    "record",
    [
        build_dg2(),
        build_iso_19794_2005(),
        build_iso_19794_2005(b"image").replace(b"010", b"999"),
        build_iso_19794_2005(b"image")[:14] + b"\xff" * 4 + build_iso_19794_2005(b"image")[18:],
        emit(1, 1, 21, emit(1, 1, 97, b"\x02\x01\x01" * 100_000)),
        emit(1, 1, 21, b"\x7f\x61\x80" * 100_000),
    ],
    ids=["no template", "no image", "unknown version", "overlong block", "too many fields", "excessive nesting"],
)
def test_record_without_readable_image_is_rejected(record):
    assert get_error_reason(record) is Reason.BAD_FACE_RECORD


def test_oversized_record_is_rejected():
    assert get_error_reason(build_iso_19794_2005(bytes(MAX_RECORD_BYTES))) is Reason.FILE_TOO_LARGE
