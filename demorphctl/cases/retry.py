"""`retry`: put decided cases back into the queue."""

from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, select

from demorphctl.cases.case import ALL_CASES, IS_LISTED, Case, Selection, enqueue_cases
from demorphctl.db.ids import format_timestamp
from demorphctl.db.schema import cases
from demorphctl.decision.decision import Outcome
from demorphctl.errors import FAILURE_REASONS
from demorphctl.integrity import audit_log
from demorphctl.workspace.workspace import Workspace

HAS_FAILED = cases.c.reason.in_([reason.value for reason in FAILURE_REASONS])


def retry(workspace: Workspace, selection: Selection = ALL_CASES, outcomes: Collection[Outcome] = ()) -> int:
    """Queue the cases of `selection` that have one of `outcomes` again, and return their number.

    Without `outcomes`, queue the cases in `selection.cases`, or else those that crashed, timed out or were
    inconclusive. A case's verdict stays current until it has a new one, and is then retained as history.
    """
    outcome_condition: ColumnElement[bool]
    if outcomes or selection.cases:
        outcome_condition = cases.c.outcome.in_([outcome.value for outcome in outcomes or Outcome])
    else:
        outcome_condition = HAS_FAILED | (cases.c.outcome == Outcome.INCONCLUSIVE.value)
    with workspace.write_transaction() as connection:
        is_selected = selection.build_condition(connection) & IS_LISTED
        should_retry = is_selected & outcome_condition & cases.c.waiting_since.is_(None)
        rows = connection.execute(select(cases).where(should_retry).order_by(cases.c.batch))
        retried_cases = [Case.from_row(row) for row in rows]
        connection.execute(cases.update().where(should_retry).values(waiting_since=format_timestamp()))
        entries = ((f"retry:case:{case.id}", None) for case in retried_cases)
        audit_log.append_audit_entries(workspace, connection, "requeued", entries)
        orphaned_cases = _recover_orphaned_cases(workspace, connection, is_selected)
        cases_by_id = {case.id: case for case in (*retried_cases, *orphaned_cases)}
        enqueue_cases(workspace, connection, list(cases_by_id.values()))
    return len(cases_by_id)


def _recover_orphaned_cases(
    workspace: Workspace, connection: Connection, is_selected: ColumnElement[bool]
) -> list[Case]:
    """Mark each selected case without a verdict as waiting, and return the waiting cases that have no job.

    Apart from the cases that are being retried, only database corruption leaves a case in either state.
    """
    is_undecided = cases.c.waiting_since.is_(None) & (cases.c.run == 0)
    connection.execute(cases.update().where(is_selected, is_undecided).values(waiting_since=format_timestamp()))
    queued_keys = {key for _, key in workspace.queue.iter_keys(connection)}
    waiting_rows = connection.execute(select(cases).where(is_selected, cases.c.waiting_since.is_not(None)))
    return [Case.from_row(row) for row in waiting_rows if row.id not in queued_keys]
