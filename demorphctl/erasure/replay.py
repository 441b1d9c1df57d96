"""Carry out an erasure from its journal, from its order, or from its deferral. Each step is idempotent."""

import logging
from collections import defaultdict

from sqlalchemy import select, union

from demorphctl.calibration.bona_fide import delete_bona_fide_faces
from demorphctl.cases.export import publish_batches
from demorphctl.cases.holds import Hold, delete_holds, find_held_records
from demorphctl.db.schema import bona_fide, cases, history, portraits
from demorphctl.erasure.calibration_photos import purge_bona_fide
from demorphctl.erasure.deferral import (
    DeferredErasure,
    defer_erasures,
    delete_deferred_erasures,
    read_deferred_erasures,
)
from demorphctl.erasure.journal import ErasureJournal
from demorphctl.erasure.orders import (
    ErasureOrder,
    hash_subject_ids,
    list_unapplied_orders,
    log_order_as_applied,
    read_order,
)
from demorphctl.erasure.purge import purge_case_ids
from demorphctl.erasure.redaction import apply_redactions, plan_redactions, validate_redactions
from demorphctl.erasure.removal import erase_portraits, erase_subjects, find_held_subjects
from demorphctl.erasure.transaction import open_erasure_transaction, vacuum_database
from demorphctl.text import format_count
from demorphctl.workspace.tombstones import add_tombstones
from demorphctl.workspace.workspace import Workspace

log = logging.getLogger(__name__)


def release(
    workspace: Workspace, *, case: str | None = None, subject: str | None = None, reason: str | None = None
) -> list[Hold]:
    """Release and return the holds on `case` or on `subject`, and finish the erasures that only they postponed.

    Only a hold with `reason` is released. It may be omitted if all of them have the same reason.
    """
    released_holds = delete_holds(workspace, case, subject, reason)
    finish_deferred_erasures(workspace)
    return released_holds


def replay_journal(workspace: Workspace, journal: ErasureJournal) -> None:
    if journal.cases:
        purge_case_ids(workspace, journal.cases)
    if journal.subjects:
        erase_subjects(workspace, set(journal.subjects))
    if journal.portraits:
        erase_portraits(workspace, set(journal.portraits))
    if journal.bona_fide:
        purge_bona_fide(workspace)
    # If the process was killed after its commit, the calls above found nothing to delete and skipped these steps.
    with workspace.lock("evidence"):
        workspace.delete_rollback_copy()
        publish_batches(workspace)
        vacuum_database(workspace)


def replay_orders(workspace: Workspace) -> None:
    """Apply the orders that the database lacks, as one erasure of each kind, because each erasure ends in a vacuum."""
    with workspace.read_transaction() as connection:
        paths = list_unapplied_orders(workspace, connection)
    if not paths:
        return
    log.warning(
        "Repeating %s from %s, which this database lacks.", format_count(len(paths), "erasure"), paths[0].parent
    )
    orders = [read_order(path) for path in paths]
    order = ErasureOrder(
        **{name: [value for order in orders for value in getattr(order, name)] for name in ErasureOrder.model_fields}
    )

    held_names = []
    held_case_ids = purge_case_ids(workspace, order.cases, is_replay=True).held if order.cases else []
    if order.subject_hashes:
        subject_ids = _resolve_subject_hashes(workspace, order.subject_hashes)
        held_names += erase_subjects(workspace, subject_ids, replayed_order=order).held_subjects
    if order.portraits:
        held_names += erase_portraits(workspace, set(order.portraits), is_replay=True).held_subjects
    with open_erasure_transaction(workspace) as erasure:
        connection = erasure.connection
        if photo_ids := set(order.bona_fide).intersection(connection.scalars(select(bona_fide.c.id))):
            erasure.begin(ErasureJournal())
            delete_bona_fide_faces(workspace, connection, photo_ids)
        defer_erasures(workspace, connection, (DeferredErasure("purge_case", None, case) for case in held_case_ids))
        # These also cover the files that were first imported after the backup, and may still be in an input directory.
        add_tombstones(workspace, connection, order.tombstones)
        for path in paths:
            log_order_as_applied(workspace, connection, path.stem)
    if held_names or held_case_ids:
        log.warning("Left as they are, because of a legal hold: %s", " ".join(sorted({*held_names, *held_case_ids})))


def finish_deferred_erasures(workspace: Workspace) -> None:
    """Carry out each deferred erasure that no hold postpones any longer."""
    with workspace.read_transaction() as connection:
        erasures = read_deferred_erasures(connection)
        held_case_ids = find_held_records(connection).case_ids
        subject_ids = {str(erasure.subject) for erasure in erasures if erasure.operation == "remove_subject"}
        subject_ids -= find_held_subjects(connection, subject_ids)
    case_erasures = [erasure for erasure in erasures if erasure.case_id and erasure.case_id not in held_case_ids]
    if not subject_ids and not case_erasures:
        return
    log.warning("Finishing an erasure that a legal hold had postponed.")
    if subject_ids:
        erase_subjects(workspace, subject_ids)
    if purged_ids := [str(erasure.case_id) for erasure in case_erasures if erasure.operation == "purge_case"]:
        purge_case_ids(workspace, purged_ids, is_replay=True)
    if case_erasures:
        _finish_case_erasures(workspace, case_erasures)


def _finish_case_erasures(workspace: Workspace, erasures: list[DeferredErasure]) -> None:
    """Redact only the cases of `erasures`: their subjects are erased, and the ids may have been enrolled again."""
    erasures_by_case = defaultdict(list)
    for erasure in erasures:
        erasures_by_case[str(erasure.case_id)].append(erasure)
    with open_erasure_transaction(workspace) as transaction:
        connection = transaction.connection
        unheld_ids = erasures_by_case.keys() - find_held_records(connection).case_ids
        redactions = []
        for case_id in unheld_ids:
            subject_ids = {erasure.subject for erasure in erasures_by_case[case_id] if erasure.subject}
            operations = {erasure.operation for erasure in erasures_by_case[case_id]}
            redactions += plan_redactions(
                connection,
                subject_ids,
                shown_case_ids=[case_id] if "redact_face" in operations else [],
                applicant_case_ids=[case_id] if "redact_applicant" in operations else [],
                only_case_id=case_id,
            )
        validate_redactions(connection, redactions)
        transaction.begin(ErasureJournal())
        apply_redactions(workspace, connection, redactions)
        finished_erasures = {erasure for erasure in erasures if erasure.case_id in unheld_ids}
        delete_deferred_erasures(workspace, connection, finished_erasures)


def _resolve_subject_hashes(workspace: Workspace, subject_hashes: list[str]) -> set[str]:
    """Return the subject ids in the database that have one of `subject_hashes`."""
    columns = (portraits.c.subject, history.c.subject, cases.c.applicant)
    query = union(*(select(column).where(column.is_not(None)) for column in columns))
    with workspace.read_transaction() as connection:
        ids_by_hash = hash_subject_ids(connection, connection.scalars(query).all())
    return {ids_by_hash[subject_hash] for subject_hash in subject_hashes if subject_hash in ids_by_hash}
