import pytest

from demorphctl.decision.identity import ApplicantIdentity, resolve_applicant_identity
from demorphctl.decision.scores import IdentityComparisons, LiveCaptureCandidate
from tests.decision.scenarios import CALIBRATED_POLICY, UNCALIBRATED_POLICY

IDENTIFIED = LiveCaptureCandidate("other", identity_score=0.8)
BELOW_THRESHOLD = LiveCaptureCandidate("other", identity_score=0.65)


@pytest.mark.parametrize(
    ("claimed_to_photo", "live_to_claimed", "live_candidate", "reference_subject", "uses_live_capture", "is_impostor"),
    [
        pytest.param(0.8, 0.8, None, "claimed", True, False, id="mated live capture"),
        pytest.param(0.8, 0.5, None, "claimed", True, False, id="aged live capture"),
        pytest.param(0.8, 0.5, BELOW_THRESHOLD, "claimed", True, False, id="aged live capture with a look-alike"),
        pytest.param(0.8, 0.5, IDENTIFIED, "claimed", False, True, id="similar impostor who is enrolled"),
        pytest.param(0.3, 0.1, None, "claimed", False, True, id="impostor, holder in photo"),
        pytest.param(0.1, 0.1, None, None, True, True, id="impostor, holder not in photo"),
        pytest.param(0.1, 0.1, IDENTIFIED, "other", True, True, id="enrolled impostor, holder not in photo"),
        pytest.param(None, None, None, None, True, False, id="first-time applicant"),
        pytest.param(None, None, IDENTIFIED, "other", True, False, id="new id for an enrolled person"),
    ],
)
def test_live_capture_determines_start_of_search(
    claimed_to_photo, live_to_claimed, live_candidate, reference_subject, uses_live_capture, is_impostor
):
    identities = IdentityComparisons("claimed", claimed_to_photo, 0.5, live_to_claimed, live_candidate)
    assert resolve_applicant_identity(identities, CALIBRATED_POLICY) == ApplicantIdentity(
        applicant_id="claimed",
        reference_subject=reference_subject,
        uses_live_capture=uses_live_capture,
        live_subject="other" if live_candidate is IDENTIFIED else None,
        is_impostor=is_impostor,
    )


def test_search_starts_from_claimed_portraits_without_live_capture():
    applicant = resolve_applicant_identity(IdentityComparisons("claimed", claimed_to_photo=0.1), CALIBRATED_POLICY)
    assert applicant.reference_subject == "claimed"
    assert not applicant.uses_live_capture
    assert not applicant.is_impostor


def test_live_subject_is_identified_without_calibration():
    identities = IdentityComparisons(live_to_photo=0.8, live_candidate=IDENTIFIED)
    assert resolve_applicant_identity(identities, UNCALIBRATED_POLICY).applicant_id == "other"


@pytest.mark.parametrize(("residual_similarity", "live_subject"), [(0.1, None), (0.45, "other")])
def test_subject_is_a_second_record_only_if_the_claimed_portrait_does_not_explain_the_match(
    residual_similarity, live_subject
):
    candidate = LiveCaptureCandidate("other", identity_score=0.75, residual_similarity=residual_similarity)
    applicant = resolve_applicant_identity(IdentityComparisons("claimed", 0.8, 0.8, 0.8, candidate), CALIBRATED_POLICY)
    assert applicant.live_subject == live_subject
    assert not applicant.is_impostor
