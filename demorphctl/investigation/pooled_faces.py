"""`rings --faces`: one generated face for each hidden face that several cases share."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from demorphctl.cases.case import Selection
from demorphctl.cases.context import ContextCache, SearchContext
from demorphctl.cases.evidence_store import EvidenceError
from demorphctl.cases.export import log_export
from demorphctl.cases.template_store import SearchableCase, iter_searchable_cases, load_stored_face
from demorphctl.db.schema import cases
from demorphctl.dcgan.pooling import MorphWithReference, draw_pooled_face
from demorphctl.inputs.generated_images import encode_generated_image
from demorphctl.investigation.case_linking import HIDDEN_FACE_ROLE, CaseLink
from demorphctl.investigation.hidden_faces import SAME_PHOTO_SIMILARITY, find_known_contributor
from demorphctl.search.normalization import compute_similarity
from demorphctl.workspace.workspace import Workspace

log = logging.getLogger(__name__)


def iter_pooled_faces(workspace: Workspace, links: Sequence[CaseLink]) -> Iterator[tuple[str, bytes]]:
    """Yield the label of each hidden face in `links`, such as `face 2`, and its JPEG, which is marked as generated."""
    case_ids_by_label = defaultdict[str, list[str]](list)
    for link in links:
        if link.role == HIDDEN_FACE_ROLE:
            case_ids_by_label[link.through].append(link.case_id)
    if not case_ids_by_label:
        return
    context = ContextCache(workspace).get_context()
    models = context.models
    for label, case_ids in case_ids_by_label.items():
        pairs = []
        for searchable in iter_searchable_cases(workspace, models, cases.c.id.in_(case_ids)):
            try:
                pair = _load_morph_with_reference(workspace, context, searchable)
            except EvidenceError as error:
                log.warning("Case %s was left out of %s. %s", searchable.case.id, label, error)
                continue
            if pair is not None:
                pairs.append(pair)
        if not pairs:
            log.warning("No image of %s was drawn: none of its cases has a photo of a known contributor.", label)
            continue
        log_export(workspace, Selection(cases=case_ids), "pooled-face")
        yield label, encode_generated_image(draw_pooled_face(models.differential, models.detector, pairs))


def _load_morph_with_reference(
    workspace: Workspace, context: SearchContext, searchable: SearchableCase
) -> MorphWithReference | None:
    """Return a case's photo with the live capture or portrait that is most similar to its known contributor.

    Return None if there is no such image, or if the case may show an erased subject, who must not be drawn.
    """
    contributor = find_known_contributor(searchable, context)
    if contributor is None or searchable.case.redacted:
        return None
    gallery = context.gallery
    verdict = searchable.verdict
    vectors_by_row: dict[int | None, np.ndarray] = {}  # The live capture has the row None.
    subject_index = gallery.get_subject_index(verdict.candidates[0].subject) if verdict.candidates else None
    if subject_index is not None:
        rows = list(gallery.get_subject_rows(subject_index))
        vectors_by_row.update(zip(rows, gallery.get_portrait_vectors(rows), strict=True))
    if searchable.live_template is not None:
        vectors_by_row[None] = gallery.normalizer.center_and_normalize(searchable.live_template)

    photo_vector = gallery.normalizer.center_and_normalize(searchable.photo_template)
    similarities = {
        row: float(compute_similarity(vector, contributor.vector))
        for row, vector in vectors_by_row.items()
        if compute_similarity(vector, photo_vector) <= SAME_PHOTO_SIMILARITY  # A copy of the photo is no reference.
    }
    if not similarities:
        return None
    best_row = max(similarities, key=similarities.__getitem__)
    photo = load_stored_face(workspace, context.models, verdict, "photo")
    if best_row is None:
        return photo, load_stored_face(workspace, context.models, verdict, "reference")
    return photo, gallery.load_face(best_row)
