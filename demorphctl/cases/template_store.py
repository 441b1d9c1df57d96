"""The stored templates of decided cases, with which they can be searched again without a new examination."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, Connection, Row, select

from demorphctl.cases.case import IS_LISTED, Case, read_case
from demorphctl.cases.evidence_store import EvidenceError, read_stored_image
from demorphctl.cases.verdict import ImageName, Verdict
from demorphctl.db.schema import cases, templates, verdicts
from demorphctl.decision.decision import Outcome
from demorphctl.faces.face import AlignedFace, decode_jpeg
from demorphctl.integrity.record_digests import (
    iter_checked_rows,
    matches_logged_digest,
    select_logged_digest,
    upsert_rows,
)
from demorphctl.search.model_set import ModelSet
from demorphctl.search.templates import TEMPLATE_DTYPE
from demorphctl.workspace.workspace import Workspace

log = logging.getLogger(__name__)

PAGE_SIZE = 200
_SEARCHABLE_CASES = (
    select(cases, verdicts.c.case_id, verdicts.c.record, select_logged_digest(verdicts))
    .join(verdicts, (verdicts.c.case_id == cases.c.id) & (verdicts.c.run == cases.c.run))
    .where(IS_LISTED, cases.c.outcome != Outcome.UNPROCESSABLE.value)
    .order_by(cases.c.id)
    .limit(PAGE_SIZE)
)


@dataclass(frozen=True)
class SearchableCase:
    case: Case
    record: str
    """The JSON of the current verdict, which is parsed only if it is needed."""
    photo_template: np.ndarray
    live_template: np.ndarray | None

    @cached_property
    def verdict(self) -> Verdict:
        return Verdict.model_validate_json(self.record)


def build_template_row(
    case: Case, models: ModelSet, photo_template: np.ndarray, live_template: np.ndarray | None
) -> dict[str, object] | None:
    """Return the row for the table `templates`, or `None` if the photos of `case` may show an erased subject."""
    if case.redacted:
        return None
    return {
        "id": case.id,
        "describer": models.template_extractor.sha256,
        "photo": photo_template.astype(TEMPLATE_DTYPE).tobytes(),
        "live": None if live_template is None else live_template.astype(TEMPLATE_DTYPE).tobytes(),
    }


def load_stored_face(workspace: Workspace, models: ModelSet, verdict: Verdict, name: ImageName) -> AlignedFace:
    """Decode the aligned crop `name` of `verdict`, and fit its landmarks."""
    return models.detector.fit_landmarks(decode_jpeg(read_stored_image(workspace, verdict.images[name])))


def iter_searchable_cases(
    workspace: Workspace, models: ModelSet, *conditions: ColumnElement[bool]
) -> Iterator[SearchableCase]:
    """Yield the decided cases that match `conditions`, ordered by id."""
    after_id: str | None = ""
    while after_id is not None:
        page, after_id = read_searchable_page(workspace, models, after_id, *conditions)
        yield from page


def read_searchable_page(
    workspace: Workspace, models: ModelSet, after_id: str, *conditions: ColumnElement[bool]
) -> tuple[list[SearchableCase], str | None]:
    """Return the next cases with an id above `after_id`, and the `after_id` of the next page if there may be one.

    A template that is missing, altered or from another extractor is extracted again from the stored crop.
    A case whose verdict or crop is altered is skipped with a warning.
    """
    with workspace.read_transaction() as connection:
        rows = connection.execute(_SEARCHABLE_CASES.where(cases.c.id > after_id, *conditions)).all()
        template_rows = _read_valid_templates(connection, models, [row.id for row in rows])
    page = []
    recomputed_cases = []
    for row in rows:
        case = Case.from_row(row)
        try:
            if not matches_logged_digest(verdicts, row):
                raise EvidenceError("Its verdict has been altered: run `demorphctl verify`.")
            if case.id in template_rows:
                searchable_case = _decode_templates(case, row.record, template_rows[case.id])
            else:
                searchable_case = _extract_templates(workspace, models, case, row.record)
                if not case.redacted:
                    recomputed_cases.append(searchable_case)
        except EvidenceError as error:
            log.warning("Case %s was not searched. %s", case.id, error)
        else:
            page.append(searchable_case)
    if recomputed_cases:
        _store_templates(workspace, models, recomputed_cases)
    next_after_id = rows[-1].id if len(rows) == PAGE_SIZE else None
    return page, next_after_id


def _read_valid_templates(connection: Connection, models: ModelSet, case_ids: Sequence[str]) -> dict[str, Row[Any]]:
    is_current = templates.c.describer == models.template_extractor.sha256
    checked_rows = iter_checked_rows(connection, templates, templates.c.id.in_(case_ids), is_current)
    return {row.id: row for row, is_valid in checked_rows if is_valid}


def _decode_templates(case: Case, record: str, template_row: Row[Any]) -> SearchableCase:
    photo_template = np.frombuffer(template_row.photo, TEMPLATE_DTYPE)
    live_template = None if template_row.live is None else np.frombuffer(template_row.live, TEMPLATE_DTYPE)
    return SearchableCase(case, record, photo_template, live_template)


def _extract_templates(workspace: Workspace, models: ModelSet, case: Case, record: str) -> SearchableCase:
    verdict = Verdict.model_validate_json(record)

    def extract_template(name: ImageName) -> np.ndarray:
        face = load_stored_face(workspace, models, verdict, name)
        return models.template_extractor.extract_template(face).astype(TEMPLATE_DTYPE)

    photo_template = extract_template("photo")
    live_template = extract_template("reference") if "reference" in verdict.images else None
    return SearchableCase(case, record, photo_template, live_template)


def _store_templates(workspace: Workspace, models: ModelSet, searchable_cases: Sequence[SearchableCase]) -> None:
    """Store the templates of `searchable_cases`, except for a case that was erased or decided since it was read."""
    with workspace.write_transaction() as connection:
        rows = [
            build_template_row(searchable.case, models, searchable.photo_template, searchable.live_template)
            for searchable in searchable_cases
            if read_case(connection, searchable.case.id) == searchable.case
        ]
        upsert_rows(workspace, connection, "embedded", templates, filter(None, rows))
