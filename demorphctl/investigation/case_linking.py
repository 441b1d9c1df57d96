"""`rings`: find groups of cases that are connected through a shared subject or a shared hidden face."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sqlalchemy import select

from demorphctl.cases.case import ALL_CASES, Case, Selection
from demorphctl.cases.context import ContextCache, SearchContext
from demorphctl.cases.export import log_export
from demorphctl.cases.template_store import iter_searchable_cases
from demorphctl.cases.verdict_store import INVOLVEMENTS_QUERY
from demorphctl.db.schema import cases, mentions
from demorphctl.gallery.store import ERASED_SUBJECT_ID
from demorphctl.investigation.hidden_faces import (
    SAME_PHOTO_SIMILARITY,
    HiddenFace,
    extract_hidden_face,
    identify_hidden_face,
    link_hidden_faces,
)
from demorphctl.progress import Progress, ignore_progress
from demorphctl.search.normalization import compute_similarity
from demorphctl.workspace.workspace import Workspace

HIDDEN_FACE_ROLE = "hidden_face"


class CaseLink(BaseModel):
    """A row of `rings`: one link between a case and its ring. The field names are the column names."""

    ring: int
    case_id: str
    case: str | None
    batch: str
    file: str
    role: str
    """The roles of the subject `through` in this case, or `hidden_face`."""
    through: str
    """A subject id, or the label of a hidden face, such as `face 2`."""
    score: float | None = None
    threshold: float | None = None
    candidate: str | None = None
    """The subject found for this hidden face when all of its morphs are searched together."""


class _CaseRole(NamedTuple):
    """The fields of `CaseLink` that describe how a shared person appears in one case."""

    role: str
    score: float | None = None
    threshold: float | None = None
    candidate: str | None = None


class _SharedPerson(NamedTuple):
    """A subject or a hidden face that appears in several cases."""

    label: str
    roles_by_case: dict[str, _CaseRole]


def find_rings(
    workspace: Workspace, selection: Selection = ALL_CASES, progress: Progress = ignore_progress
) -> list[CaseLink]:
    """Return the links of each ring that contains a case in `selection`, the largest ring first.

    Rings span all batches, and are not stored.
    """
    log_export(workspace, selection, "rings")
    context = ContextCache(workspace, progress=progress).get_prepared_context()
    normalizer = context.gallery.normalizer
    cases_by_id: dict[str, Case] = {}
    photo_embeddings: dict[str, np.ndarray] = {}
    hidden_faces: dict[str, HiddenFace] = {}
    for searchable in iter_searchable_cases(workspace, context.models):
        case_id = searchable.case.id
        cases_by_id[case_id] = searchable.case
        embeddings = searchable.photo_template[normalizer.layout.embedding_columns]
        photo_embeddings[case_id] = normalizer.center_and_normalize_embeddings(embeddings)
        hidden_face = extract_hidden_face(searchable, context)
        if hidden_face is not None:
            hidden_faces[case_id] = hidden_face

    involved_subjects = _read_involved_subjects(workspace, cases_by_id)
    shared_people = [subject for subject in involved_subjects if _has_distinct_photos(subject, photo_embeddings)]
    shared_people += _find_shared_hidden_faces(hidden_faces, context)

    with workspace.read_transaction() as connection:
        selected_ids = set(connection.scalars(select(cases.c.id).where(selection.build_condition(connection))))
    # A ring needs a suspicious case, because two bona fide renewals also share their applicant.
    suspicious_ids = _find_suspicious_cases(cases_by_id, shared_people)
    rings = [
        group for group in _group_connected_cases(shared_people) if group & selected_ids and group & suspicious_ids
    ]
    rings.sort(key=lambda ring: (-len(ring), min(ring)))
    return _build_links(rings, shared_people, cases_by_id)


def _read_involved_subjects(workspace: Workspace, case_ids: Container[str]) -> Iterator[_SharedPerson]:
    """Yield each subject that has a role in any of `case_ids`."""
    query = INVOLVEMENTS_QUERY.where(mentions.c.subject != ERASED_SUBJECT_ID).order_by(mentions.c.role)
    roles_by_subject = defaultdict[str, dict[str, list[str]]](dict)
    with workspace.read_transaction() as connection:
        for row in connection.execute(query):
            if row.case_id in case_ids:
                roles_by_subject[row.subject].setdefault(row.case_id, []).append(row.role)
    for subject_id, roles_by_case in roles_by_subject.items():
        yield _SharedPerson(
            subject_id, {case_id: _CaseRole(" ".join(roles)) for case_id, roles in roles_by_case.items()}
        )


def _has_distinct_photos(person: _SharedPerson, photo_embeddings: Mapping[str, np.ndarray]) -> bool:
    """Return whether the cases of `person` contain at least two photos that are not copies of each other."""
    first_photo, *other_photos = (photo_embeddings[case_id] for case_id in person.roles_by_case)
    return any(compute_similarity(first_photo, photo) <= SAME_PHOTO_SIMILARITY for photo in other_photos)


def _find_shared_hidden_faces(
    hidden_faces: Mapping[str, HiddenFace], context: SearchContext
) -> Iterator[_SharedPerson]:
    """Yield each person who is the hidden face of several cases. `hidden_faces` is keyed by case id."""
    thresholds = context.policy.score_thresholds.get("applicant_known")
    calibration = context.calibration
    if thresholds is None or calibration is None or not calibration.link_tails or len(hidden_faces) < 2:
        return
    case_ids = list(hidden_faces)
    faces = list(hidden_faces.values())
    links = link_hidden_faces(
        faces, context.gallery, context.score_fusion, calibration.link_tails, calibration.false_lead_rate
    )
    for face_number, indices in enumerate(links.groups, start=1):
        candidate_id = identify_hidden_face([faces[index] for index in indices], context, thresholds.lead)
        roles_by_case = {
            case_ids[index]: _CaseRole(
                HIDDEN_FACE_ROLE, round(links.scores[index], 2), round(links.threshold, 2), candidate_id
            )
            for index in indices
        }
        yield _SharedPerson(f"face {face_number}", roles_by_case)


def _find_suspicious_cases(cases_by_id: Mapping[str, Case], shared_people: Sequence[_SharedPerson]) -> set[str]:
    """Return the ids of the cases that need review or have a linked hidden face."""
    case_ids = {case.id for case in cases_by_id.values() if (case.urgency or 0) > 0}
    for person in shared_people:
        for case_id, case_role in person.roles_by_case.items():
            if case_role.role == HIDDEN_FACE_ROLE:
                case_ids.add(case_id)
    return case_ids


def _group_connected_cases(shared_people: Sequence[_SharedPerson]) -> list[set[str]]:
    """Return the connected components of the graph in which cases are adjacent if they share a person."""
    case_ids = sorted({case_id for person in shared_people for case_id in person.roles_by_case})
    index_by_id = {case_id: index for index, case_id in enumerate(case_ids)}
    edges = [
        (index_by_id[first_id], index_by_id[second_id])
        for person in shared_people
        for first_id, second_id in pairwise(person.roles_by_case)
    ]
    coordinates = np.array(edges, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), coordinates), shape=(len(case_ids), len(case_ids)))
    _, component_labels = connected_components(graph, directed=False)
    groups = defaultdict[int, set[str]](set)
    for case_id, label in zip(case_ids, component_labels.tolist(), strict=True):
        groups[label].add(case_id)
    return list(groups.values())


def _build_links(
    rings: Sequence[set[str]], shared_people: Sequence[_SharedPerson], cases_by_id: Mapping[str, Case]
) -> list[CaseLink]:
    ring_number_by_case = {case_id: number for number, ring in enumerate(rings, start=1) for case_id in ring}
    links = []
    for person in shared_people:
        for case_id, case_role in person.roles_by_case.items():
            if case_id not in ring_number_by_case:
                continue
            case = cases_by_id[case_id]
            links.append(
                CaseLink(
                    ring=ring_number_by_case[case_id],
                    case_id=case_id,
                    case=case.label,
                    batch=case.batch,
                    file=case.file,
                    through=person.label,
                    **case_role._asdict(),
                )
            )
    return sorted(links, key=lambda link: (link.ring, link.through, link.batch, link.file))
