"""`search`: find the subjects and past cases in which a face may appear. No image or template of it is stored."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from demorphctl.cases.context import ContextCache, SearchContext
from demorphctl.cases.examination import extract_probe
from demorphctl.cases.template_store import SearchableCase, iter_searchable_cases
from demorphctl.db.ids import derive_id, hash_bytes
from demorphctl.decision.scores import compute_bona_fide_penalty
from demorphctl.gallery.store import read_subject_metadata
from demorphctl.inputs.decoding import decode_image
from demorphctl.inputs.photo_files import read_photo_bytes
from demorphctl.integrity.audit_log import log_access_event
from demorphctl.investigation.hidden_faces import find_known_contributor
from demorphctl.investigation.prefilter import CasePrefilter
from demorphctl.progress import Progress, ignore_progress
from demorphctl.search.identification import Probe, search_gallery
from demorphctl.search.normalization import compute_similarity
from demorphctl.search.pair_search import PairSearch, ReferenceTemplate
from demorphctl.workspace.workspace import Workspace

AppearanceRole = Literal["portrait", "contributor", "photo", "live_photo", "hidden"]


class Appearance(BaseModel):
    """A row of `search`. The field names are the column names."""

    kind: Literal["subject", "case"]
    id: str
    role: AppearanceRole
    """For a subject: `portrait`, or `contributor` if the searched photo may be a morph that contains the subject.
    For a case: its `photo`, its `live_photo`, or `hidden` if the face may be the photo's hidden contributor.
    """
    score: float
    threshold: float | None
    """`None` without a calibration. Only faces above the mated similarity threshold are listed then."""
    case: str | None = None
    batch: str | None = None
    file: str | None = None
    office_data: dict[str, str] = {}


class _Match(NamedTuple):
    score: float
    threshold: float | None


def search(workspace: Workspace, photo: Path, progress: Progress = ignore_progress) -> list[Appearance]:
    """Return the appearances of the face in `photo`: subjects first, then cases, each ordered by descending score."""
    image_data = read_photo_bytes(photo)
    contexts = ContextCache(workspace, progress=progress)
    models = contexts.get_context().models
    probe = extract_probe(models.detector.detect_single_face(decode_image(image_data)).face, models)
    log_access_event(workspace, "searched", f"photo:{derive_id(hash_bytes(image_data))}")
    context = contexts.get_prepared_context()
    appearances = _search_subjects(workspace, probe, context) + _search_cases(workspace, probe, context)
    return sorted(appearances, key=lambda appearance: (appearance.kind == "case", -appearance.score, appearance.id))


def _search_subjects(workspace: Workspace, probe: Probe, context: SearchContext) -> list[Appearance]:
    gallery = context.gallery
    appearances: dict[str, Appearance] = {}
    pair_search = _create_pair_search(probe.template, context)
    pair_search.rank_candidates(None)  # Loads the shortlist into `loaded_references`.
    for subject_index, reference in pair_search.loaded_references.items():
        match = _match_whole_photo(pair_search, reference, context) if reference else None
        if match:
            subject_id = gallery.get_subject_id(subject_index)
            appearances[subject_id] = _build_appearance("subject", subject_id, "portrait", match)

    decision = search_gallery(probe, gallery, context.score_fusion, context.policy).decision
    for candidate in decision.candidates:
        if candidate.lead and candidate.score and decision.thresholds and candidate.subject not in appearances:
            match = _Match(candidate.score, decision.thresholds.lead)
            appearances[candidate.subject] = _build_appearance("subject", candidate.subject, "contributor", match)

    with workspace.read_transaction() as connection:
        for subject_id, metadata in read_subject_metadata(connection, appearances).items():
            appearances[subject_id].office_data = metadata
    return list(appearances.values())


def _search_cases(workspace: Workspace, probe: Probe, context: SearchContext) -> list[Appearance]:
    normalizer = context.gallery.normalizer
    face = ReferenceTemplate(normalizer.center_and_normalize(probe.template))
    face_embeddings = face.vector[None, normalizer.layout.embedding_columns]
    prefilter = CasePrefilter(context.gallery, context.score_fusion, face_embeddings)
    appearances = []
    for searchable in iter_searchable_cases(workspace, context.models):
        case = searchable.case
        case_fields = {"case": case.label, "batch": case.batch, "file": case.file, "office_data": case.office_data}
        for role, match in _match_case(face, searchable, prefilter, context).items():
            appearances.append(_build_appearance("case", case.id, role, match).model_copy(update=case_fields))
    return appearances


def _match_case(
    face: ReferenceTemplate, searchable: SearchableCase, prefilter: CasePrefilter, context: SearchContext
) -> dict[AppearanceRole, _Match]:
    """Return the roles in which `face` appears in one case. `hidden` takes precedence over `photo`."""
    matches: dict[AppearanceRole, _Match | None] = {}
    if searchable.live_template is not None:
        live_search = _create_pair_search(searchable.live_template, context)
        matches["live_photo"] = _match_whole_photo(live_search, face, context)
    if prefilter.accept_case(searchable):
        photo_search = _create_pair_search(searchable.photo_template, context)
        contributor = find_known_contributor(searchable, context)
        matches["hidden"] = _match_hidden_contributor(photo_search, face, contributor, context)
        if matches["hidden"] is None:
            matches["photo"] = _match_whole_photo(photo_search, face, context)
    return {role: match for role, match in matches.items() if match is not None}


def _match_whole_photo(pair_search: PairSearch, face: ReferenceTemplate, context: SearchContext) -> _Match | None:
    """Return a match if `face` on its own is found in the photo of `pair_search`."""
    similarity_thresholds = context.policy.similarity_thresholds
    similarity = compute_similarity(face.vector, pair_search.photo_vector)
    if similarity < similarity_thresholds.min_contributor_similarity:
        return None
    score = pair_search.compute_score(face, None)
    score_thresholds = context.policy.score_thresholds.get("photo_only")
    if score_thresholds is None:
        return _Match(score, None) if similarity > similarity_thresholds.mated_threshold else None
    return _Match(score, score_thresholds.single) if score > score_thresholds.single else None


def _match_hidden_contributor(
    pair_search: PairSearch, face: ReferenceTemplate, contributor: ReferenceTemplate | None, context: SearchContext
) -> _Match | None:
    """Return a match if `face` is in the photo of `pair_search` after the known `contributor` is projected out."""
    score_thresholds = context.policy.score_thresholds.get("applicant_known")
    if score_thresholds is None or contributor is None:
        return None
    if compute_similarity(contributor.vector, face.vector) >= context.policy.similarity_thresholds.mated_threshold:
        return None
    score = pair_search.compute_score(face, contributor) - compute_bona_fide_penalty(pair_search.morph_score)
    return _Match(score, score_thresholds.lead) if score > score_thresholds.lead else None


def _create_pair_search(template: np.ndarray, context: SearchContext) -> PairSearch:
    return PairSearch.from_template(template, context.gallery, context.score_fusion)


def _build_appearance(
    kind: Literal["subject", "case"], record_id: str, role: AppearanceRole, match: _Match
) -> Appearance:
    threshold = None if match.threshold is None else round(match.threshold, 2)
    return Appearance(kind=kind, id=record_id, role=role, score=round(match.score, 2), threshold=threshold)
