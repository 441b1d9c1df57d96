"""Find the cases, in any batch, that involve the same subject. They can reveal one person behind many passports."""

from functools import lru_cache
from typing import NamedTuple

from demorphctl.cases.verdict import Verdict
from demorphctl.cases.verdict_store import Involvement, read_involvements
from demorphctl.decision.decision import Role
from demorphctl.gallery.store import ERASED_SUBJECT_ID
from demorphctl.workspace.workspace import Workspace

MAX_LISTED_CASES = 20
"""Without a limit on the cases listed for each link, a report's size would be quadratic in its number of cases."""
_LINK_CACHE_SIZE = 2048
_ROLE_PRIORITIES = {Role.LEAD.value: 2, Role.APPLICANT.value: 1}


class SubjectLink(NamedTuple):
    """A subject who is involved in several cases."""

    subject: str
    case_count: int
    batch_count: int
    involvements: list[Involvement]
    """The subject's highest-priority role in each of at most `MAX_LISTED_CASES` cases."""


class SubjectLinkFinder:
    """Reads subject links from a workspace, with a cache for the duration of one report or page."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._get_link = lru_cache(_LINK_CACHE_SIZE)(self._read_link)

    def find_links(self, *verdicts: Verdict) -> list[SubjectLink]:
        """Return a link for each subject of `verdicts` who is involved in another photo, by descending case count."""
        subject_ids = {subject_id for verdict in verdicts for subject_id in verdict.involved_subject_ids}
        subject_ids.discard(ERASED_SUBJECT_ID)
        links = [self._get_link(subject_id) for subject_id in subject_ids]
        return sorted(filter(None, links), key=lambda link: (-link.case_count, link.subject))

    def _read_link(self, subject_id: str) -> SubjectLink | None:
        with self._workspace.read_transaction() as connection:
            involvements = read_involvements(connection, subject_id)
        # The same photo submitted twice is not a link, nor are renewals without any lead or alert.
        photo_hashes = {involvement.sha256 for involvement in involvements}
        has_lead_or_alert = any(involvement.urgency > 0 for involvement in involvements)
        if len(photo_hashes) < 2 or not has_lead_or_alert:
            return None

        by_ascending_priority = sorted(involvements, key=lambda involvement: _ROLE_PRIORITIES.get(involvement.role, 0))
        by_case_id = {involvement.case_id: involvement for involvement in by_ascending_priority}
        in_display_order = sorted(by_case_id.values(), key=lambda involvement: (involvement.batch, involvement.file))
        batch_names = {involvement.batch for involvement in involvements}
        return SubjectLink(subject_id, len(by_case_id), len(batch_names), in_display_order[:MAX_LISTED_CASES])
