"""`analyze_photo`, and the retry loop that stores its result."""

import io

import pytest
from PIL import Image

from demorphctl import api
from demorphctl.cases.context import ContextCache
from demorphctl.cases.pipeline import analyze_photo
from demorphctl.errors import Reason
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH

UNRELATED_PHOTO_PATH = SAMPLE_DIRECTORY / "flagged" / "photo-04.jpg"


def compose_side_by_side(*paths):
    images = [Image.open(path) for path in paths]
    width = max(image.width for image in images)
    canvas = Image.new("RGB", (width * len(images), max(image.height for image in images)), "white")
    for index, image in enumerate(images):
        canvas.paste(image, (index * width, 0))
    buffer = io.BytesIO()
    canvas.save(buffer, "PNG")
    return buffer.getvalue()


def test_photo_with_two_faces_is_analyzed_only_for_a_known_applicant(workspace):
    context = ContextCache(workspace).get_prepared_context().analysis_context
    two_faces = compose_side_by_side(UNRELATED_PHOTO_PATH, MORPH_PATH)
    assert analyze_photo(context, two_faces, claimed_id=APPLICANT_ID).decision.leads == [HIDDEN_ID]
    assert analyze_photo(context, two_faces).decision.reason == Reason.MULTIPLE_FACES
    analysis = analyze_photo(context, MORPH_PATH.read_bytes(), live_capture=two_faces)
    assert analysis.decision.reason == Reason.UNUSABLE_REFERENCE
    assert analysis.photo is None


@pytest.mark.parametrize("first_attempt_fails", [False, True])
def test_result_is_recomputed_after_a_gallery_change(workspace, first_attempt_fails):
    subject_counts = []

    def count_subjects(context, _record):
        subject_counts.append(len(context.gallery))
        if len(subject_counts) == 1:
            api.remove_subjects(workspace, [HIDDEN_ID])
            if first_attempt_fails:
                raise FileNotFoundError
        return len(context.gallery)

    stored_count = ContextCache(workspace).compute_and_store(
        lambda _connection: None, count_subjects, lambda _connection, _record, count: count, prepare_context=False
    )
    assert subject_counts == [40, 39]
    assert stored_count == 39


def test_result_is_recomputed_after_a_record_change(workspace):
    records = ["old"]

    def change_record(_context, record):
        records.append("new")
        return record

    stored_record = ContextCache(workspace).compute_and_store(
        lambda _connection: records[-1], change_record, lambda _connection, _record, output: output
    )
    assert stored_record == "new"
