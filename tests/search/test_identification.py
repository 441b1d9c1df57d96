"""Search the bundled sample. The assertions must hold for any adequate model, not only for the bundled weights."""

import cv2
import numpy as np
import pytest

from demorphctl.faces.face import decode_jpeg, encode_jpeg
from demorphctl.inputs.decoding import read_image
from demorphctl.morphs.wear import OCCLUSIONS
from demorphctl.search.identification import Probe, search_gallery
from demorphctl.search.reconstruction import reconstruct_contributors
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH
from tests.sample import (
    GROUND_TRUTH,
    SUBJECT_IDS,
    build_sample_fusion,
    build_sample_gallery,
    build_sample_policy,
    build_sample_probe,
    calibrate_sample_gallery,
    compute_embedding,
    load_sample_face,
    load_sample_models,
    load_sample_portrait,
    simulate_live_capture,
)

MORPH_FILE = f"flagged/{MORPH_PATH.name}"
BONA_FIDE_ROW = next(row for row in GROUND_TRUTH if row["enrolled"] and not row["hidden"])
MATED_MORPH_ROWS = [row for row in GROUND_TRUTH if len(row["enrolled"].split()) == 2]
"""The morphs whose contributors are both enrolled."""
MIN_LEAD_FRACTION = 4 / 6
"""A lower bound that any usable model meets on `MATED_MORPH_ROWS`."""


def search_sample(photo=MORPH_FILE, gallery=None, policy=None, claimed_id=None, live_template=None):
    """Search for `photo`: the name of a sample file, an `AlignedFace` or a `Probe`."""
    if isinstance(photo, str):
        photo = load_sample_face(photo)
    if not isinstance(photo, Probe):
        photo = build_sample_probe(photo)
    gallery = gallery or build_sample_gallery()
    policy = policy or build_sample_policy()
    return search_gallery(photo, gallery, build_sample_fusion(), policy, claimed_id, live_template)


def decide_sample(*args, **kwargs):
    return search_sample(*args, **kwargs).decision


def get_candidate_ids(decision):
    return [candidate.subject for candidate in decision.candidates]


def detect_face(pixels):
    return load_sample_models().detector.detect_single_face(np.ascontiguousarray(pixels)).face


def recompress_face(face):
    reduced = cv2.resize(face.pixels, None, fx=0.7, fy=0.7, interpolation=cv2.INTER_AREA)
    return detect_face(decode_jpeg(encode_jpeg(reduced, 60)))


@pytest.mark.parametrize("has_live_capture", [False, True])
@pytest.mark.parametrize("has_claimed_id", [False, True])
def test_sample_gives_only_true_leads(has_claimed_id, has_live_capture):
    lead_count = 0
    for row in GROUND_TRUTH:
        live_template = build_sample_probe(load_sample_face(f"live/{row['applicant']}.jpg")).template
        decision = decide_sample(
            row["file"],
            claimed_id=row["applicant"] if has_claimed_id else None,
            live_template=live_template if has_live_capture else None,
        )
        if not row["hidden"]:
            assert decision.leads == [], row
            assert decision.alerts == [], row
        elif has_claimed_id or has_live_capture:
            assert set(decision.leads) <= {row["hidden"]}, row
        else:
            assert set(decision.leads) <= {row["hidden"], row["applicant"]}, row
        if row in MATED_MORPH_ROWS:
            assert set(get_candidate_ids(decision)) == set(row["enrolled"].split()), row
            assert decision.matched is None, row
            lead_count += row["hidden"] in decision.leads
    assert lead_count >= MIN_LEAD_FRACTION * len(MATED_MORPH_ROWS)


def test_texture_alone_ranks_hidden_contributor_first():
    texture_model = load_sample_models().template_extractor.texture
    subject_ids = [subject_id for subject_id in SUBJECT_IDS if subject_id != APPLICANT_ID]
    references = np.array([texture_model.extract_features(load_sample_portrait(subject)) for subject in subject_ids])
    cosines = references @ texture_model.extract_features(load_sample_face(MORPH_FILE))
    assert subject_ids[cosines.argmax()] == HIDDEN_ID


def test_pair_is_found_when_texture_channel_is_noise():
    columns = load_sample_models().template_extractor.layout.channels["texture"]
    for row in MATED_MORPH_ROWS:
        face = load_sample_face(row["file"])
        template = build_sample_probe(face).template.copy()
        template[columns] = np.roll(template[columns], 500)
        decision = decide_sample(Probe(face, template), claimed_id=row["applicant"])
        assert get_candidate_ids(decision) == [row["applicant"], row["hidden"]]


def test_mirrored_photo_gives_same_lead():
    original = decide_sample(MORPH_FILE, claimed_id=APPLICANT_ID)
    mirrored = decide_sample(detect_face(read_image(MORPH_PATH)[:, ::-1]), claimed_id=APPLICANT_ID)
    assert mirrored.leads == original.leads == [HIDDEN_ID]
    assert mirrored.lead_score == pytest.approx(original.lead_score, rel=0.15)


def test_mirrored_portrait_is_a_gallery_copy():
    assert decide_sample(detect_face(load_sample_portrait("S020").pixels[:, ::-1])).gallery_copies == ["S020"]


def apply_fixed_occlusion(draw_occlusion, face):
    """Draw the identical occlusion on every `face`."""
    return load_sample_models().detector.fit_landmarks(draw_occlusion(face, np.random.default_rng(3)).pixels)


@pytest.mark.parametrize("draw_occlusion", OCCLUSIONS)
def test_occluded_morph_gives_both_contributors_as_candidates(draw_occlusion):
    photo = apply_fixed_occlusion(draw_occlusion, load_sample_face(MORPH_FILE))
    assert get_candidate_ids(decide_sample(photo, claimed_id=APPLICANT_ID)) == [APPLICANT_ID, HIDDEN_ID]


@pytest.mark.parametrize("draw_occlusion", OCCLUSIONS)
def test_shared_occlusion_gives_no_false_lead(draw_occlusion):
    occluded_portraits = {
        subject_id: apply_fixed_occlusion(draw_occlusion, load_sample_portrait(subject_id))
        for subject_id in SUBJECT_IDS[30:34]
    }
    gallery = build_sample_gallery(excluded_ids=occluded_portraits, extra_portraits=occluded_portraits.items())
    for subject_id in ("S001", "S009", "S014", "S016", "S043"):
        photo = apply_fixed_occlusion(draw_occlusion, load_sample_face(f"live/{subject_id}.jpg"))
        assert decide_sample(photo, gallery, claimed_id=subject_id).leads == []


def test_bona_fide_photo_is_matched_with_low_morph_score():
    decision = decide_sample(BONA_FIDE_ROW["file"])
    assert decision.outcome == "no_lead"
    assert decision.matched == BONA_FIDE_ROW["applicant"]
    assert decision.morph_score < decide_sample(MORPH_FILE).morph_score


def test_photo_of_another_subject_raises_alert():
    decision = decide_sample(BONA_FIDE_ROW["file"], claimed_id="S020")
    assert decision.leads == []
    assert decision.matched == BONA_FIDE_ROW["applicant"]
    assert get_candidate_ids(decision)[0] == "S020"
    assert decision.matched_is_not_applicant
    assert decision.alerts == ["photo_is_not_applicant"]


def test_duplicate_enrolment_is_not_a_second_contributor():
    live_capture = load_sample_face(f"live/{BONA_FIDE_ROW['applicant']}.jpg")
    gallery = build_sample_gallery(extra_portraits=[("duplicate", live_capture)])
    assert decide_sample(BONA_FIDE_ROW["file"], gallery).leads == []


def test_subject_with_many_portraits_is_not_a_false_lead():
    non_mated_id = get_candidate_ids(decide_sample(BONA_FIDE_ROW["file"]))[1]
    portraits = [(non_mated_id, simulate_live_capture(non_mated_id, seed)) for seed in range(50)]
    gallery = build_sample_gallery(extra_portraits=portraits)
    assert len(gallery) == len(SUBJECT_IDS)
    assert decide_sample(MORPH_FILE, gallery, claimed_id=APPLICANT_ID).leads == [HIDDEN_ID]
    for row in GROUND_TRUTH:
        if non_mated_id not in row["enrolled"]:
            assert non_mated_id not in decide_sample(row["file"], gallery).leads, row


def test_contributor_enrolled_under_several_ids_is_one_lead():
    portraits = [(f"{HIDDEN_ID}-{seed}", simulate_live_capture(HIDDEN_ID, seed)) for seed in range(8)]
    gallery = build_sample_gallery(extra_portraits=portraits)
    # Nine records of one face widen so small a gallery's non-mated distribution, which lowers every score.
    (lead,) = decide_sample(MORPH_FILE, gallery, build_sample_policy(false_lead_rate=0.2), APPLICANT_ID).leads
    assert lead.startswith(HIDDEN_ID)


def test_gallery_copy_is_reported_without_displacing_contributors():
    gallery = build_sample_gallery(extra_portraits=[("holder", recompress_face(load_sample_face(MORPH_FILE)))])
    decision = decide_sample(MORPH_FILE, gallery)
    assert decision.gallery_copies == ["holder"]
    assert set(decision.leads) == {APPLICANT_ID, HIDDEN_ID}
    assert decision.alerts == ["photo_is_enrolled"]


@pytest.mark.parametrize("has_claimed_id", [False, True])
def test_hidden_contributor_is_found_when_morph_is_applicants_only_portrait(has_claimed_id):
    """With no reference of the applicant to project out, the higher unpaired threshold applies.

    The sample's composites share parts, which puts that threshold out of reach at the sample's usual rate.
    """
    policy = build_sample_policy(false_lead_rate=0.2)
    lead_count = 0
    for row in MATED_MORPH_ROWS:
        applicant_id = row["applicant"]
        photo = load_sample_face(row["file"])
        gallery = build_sample_gallery(
            excluded_ids=[applicant_id], extra_portraits=[(applicant_id, recompress_face(photo))]
        )
        decision = decide_sample(photo, gallery, policy, claimed_id=applicant_id if has_claimed_id else None)
        assert decision.gallery_copies == [applicant_id]
        assert decision.alerts[0] == "photo_is_enrolled"
        assert decision.matched is None
        assert row["hidden"] in get_candidate_ids(decision)
        assert set(decision.leads) <= {row["hidden"]}
        lead_count += len(decision.leads)
    assert lead_count >= MIN_LEAD_FRACTION * len(MATED_MORPH_ROWS)


def test_unenrolled_hidden_contributor_is_reconstructed():
    models = load_sample_models()
    photo = build_sample_probe(load_sample_face(MORPH_FILE))
    search_result = search_sample(photo, build_sample_gallery(excluded_ids=[HIDDEN_ID]))
    assert search_result.decision.leads == []

    hidden_crop = reconstruct_contributors(photo, None, search_result, models).faces["face_hidden"]
    reconstruction_embedding = compute_embedding(models.detector.fit_landmarks(hidden_crop))
    hidden_embedding = compute_embedding(load_sample_portrait(HIDDEN_ID))
    toward_hidden = hidden_embedding - compute_embedding(load_sample_portrait(APPLICANT_ID))
    assert reconstruction_embedding @ toward_hidden > compute_embedding(photo.face) @ toward_hidden


@pytest.mark.parametrize(("subject_count", "suggests_rate"), [(1, False), (2, False), (6, True)])
def test_small_gallery_is_inconclusive(subject_count, suggests_rate):
    gallery = build_sample_gallery(excluded_ids=SUBJECT_IDS[subject_count:])
    calibration = calibrate_sample_gallery(gallery, 0.01)
    policy = calibration.build_policy(load_sample_models().score_fusion.similarity_thresholds)
    decision = decide_sample(MORPH_FILE, gallery, policy)
    assert decision.outcome == "inconclusive"
    assert decision.leads == []
    assert len(decision.candidates) == min(subject_count, 2)
    assert ("--false-lead-rate 0.143" in calibration.unusable_reason) == suggests_rate
