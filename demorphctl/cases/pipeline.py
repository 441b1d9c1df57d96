"""The analysis of one photo, from its bytes to a decision. Nothing here reads or writes a workspace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from demorphctl.cases.verdict import FaceBox
from demorphctl.decision.decision import Candidate, Decision, Outcome, Role
from demorphctl.decision.policy import DecisionPolicy
from demorphctl.errors import Reason, UnusablePhotoError
from demorphctl.faces.detector import DetectedFace, FaceDetector, build_multiple_faces_error
from demorphctl.inputs.decoding import decode_image_with_scale
from demorphctl.search.fusion import ScoreFusion
from demorphctl.search.gallery import Gallery
from demorphctl.search.identification import Probe, SearchResult, is_searchable, search_gallery
from demorphctl.search.templates import TemplateExtractor


@dataclass(frozen=True)
class DetectedProbe:
    """A probe, with the location of its face in the submitted image."""

    probe: Probe
    location: FaceBox


@dataclass(frozen=True)
class AnalysisContext:
    """The inputs of `analyze_photo` that are the same for every photo."""

    extract_probes: Callable[[bytes], Sequence[DetectedProbe]]
    """`extract_probes` bound to its models. A caller that analyzes a file more than once may memoize it."""
    gallery: Gallery
    score_fusion: ScoreFusion
    policy: DecisionPolicy


@dataclass(frozen=True)
class PhotoAnalysis:
    """A decision with its intermediate results, all of which are `None` if the outcome is `unprocessable`."""

    decision: Decision
    photo: DetectedProbe | None = None
    live_capture: Probe | None = None
    comparison: SearchResult | None = None


def analyze_photo(
    context: AnalysisContext, photo: bytes, live_capture: bytes | None = None, claimed_id: str | None = None
) -> PhotoAnalysis:
    """Decide who contributed to `photo`, given the applicant's `live_capture` and `claimed_id` if they are known.

    An unusable `photo` or `live_capture` raises no error: the outcome is then `unprocessable`, with a reason.
    """
    if claimed_id and (similar_id := context.gallery.find_similar_id(claimed_id)):
        return PhotoAnalysis(_build_ambiguous_id_decision(similar_id))
    try:
        faces = context.extract_probes(photo)
        live_probe = _extract_live_probe(context, live_capture)
        face = _select_face(context, faces, live_probe, claimed_id)
        validate_probe_quality(face.probe)
    except UnusablePhotoError as error:
        return PhotoAnalysis(build_unprocessable_decision(error.reason, error.detail))
    comparison = _search_gallery(context, face.probe, live_probe, claimed_id)
    return PhotoAnalysis(comparison.decision, face, live_probe, comparison)


def extract_probes(
    detector: FaceDetector, template_extractor: TemplateExtractor, image_data: bytes
) -> list[DetectedProbe]:
    """Decode `image_data` and return a probe for each face in it, the largest first.

    Raise `UnusablePhotoError` if the image cannot be decoded or has no usable face.
    """
    image, scale = decode_image_with_scale(image_data)
    probes = []
    for detection in detector.detect_faces(image):
        probe = Probe(detection.face, template_extractor.extract_template(detection.face))
        probes.append(DetectedProbe(probe, _build_face_box(detection, scale)))
    return probes


def build_unprocessable_decision(reason: Reason, detail: str | None) -> Decision:
    return Decision(outcome=Outcome.UNPROCESSABLE, reason=reason, detail=detail)


def _build_ambiguous_id_decision(enrolled_id: str) -> Decision:
    """Report a claimed id that nearly equals `enrolled_id`.

    `submit` rejects such an id, so in casework the subject was enrolled while the case was queued.
    """
    return Decision(
        outcome=Outcome.UNPROCESSABLE,
        reason=Reason.AMBIGUOUS_APPLICANT,
        detail="The applicant's id differs from an enrolled one only by case, spaces, zeros or notation.",
        candidates=[Candidate(subject=enrolled_id, score=None, role=Role.SIMILAR_ID)],
    )


def _build_face_box(detection: DetectedFace, scale: float) -> FaceBox:
    """Convert `detection` to the coordinates of the submitted image, which is `scale` times the decoded size."""
    left, top, right, bottom = (round(edge * scale, 1) for edge in detection.box)
    return FaceBox(
        box=(left, top, right, bottom), confidence=round(detection.confidence, 4), rotation=detection.rotation
    )


def _extract_live_probe(context: AnalysisContext, live_capture: bytes | None) -> Probe | None:
    """Return the probe of the only face in `live_capture`, or raise with the reason `unusable_reference`."""
    if live_capture is None:
        return None
    try:
        faces = context.extract_probes(live_capture)
        if len(faces) > 1:
            raise build_multiple_faces_error()
        validate_probe_quality(faces[0].probe)
    except UnusablePhotoError as error:
        raise UnusablePhotoError(Reason.UNUSABLE_REFERENCE, f"The live photo ({error.reason}): {error}") from error
    return faces[0].probe


def _select_face(
    context: AnalysisContext, faces: Sequence[DetectedProbe], live_probe: Probe | None, claimed_id: str | None
) -> DetectedProbe:
    """Return the element of `faces` to analyze, or raise with the reason `multiple_faces`.

    Among several faces, exactly one must contain the applicant, and that face must give a lead.
    Any other choice could clear a case on the wrong face.
    """
    if len(faces) == 1:
        return faces[0]
    applicant_faces = []
    for face in faces:
        decision = _search_gallery(context, face.probe, live_probe, claimed_id).decision
        if decision.mode == "applicant_known" and is_searchable(face.probe):
            applicant_faces.append((face, decision))
    if len(applicant_faces) == 1:
        face, decision = applicant_faces[0]
        if decision.leads:
            return face
    raise build_multiple_faces_error()


def validate_probe_quality(probe: Probe) -> None:
    if not is_searchable(probe):
        raise UnusablePhotoError(Reason.POOR_QUALITY, "The face is too covered or too poor to be compared with anyone.")


def _search_gallery(
    context: AnalysisContext, probe: Probe, live_probe: Probe | None, claimed_id: str | None
) -> SearchResult:
    live_template = live_probe.template if live_probe else None
    return search_gallery(probe, context.gallery, context.score_fusion, context.policy, claimed_id, live_template)
