"""Finish the erasures that were killed, that a restore has undone, or that a legal hold has postponed."""

import logging

from sqlalchemy import select

from demorphctl.db.schema import deferred_erasures
from demorphctl.erasure.journal import iter_abandoned_journals
from demorphctl.erasure.orders import list_unapplied_orders
from demorphctl.workspace.layout import ERASURE_JOURNAL_PREFIX
from demorphctl.workspace.workspace import Workspace

log = logging.getLogger(__name__)


def finish_erasures(workspace: Workspace) -> None:
    """Replay abandoned journals and unapplied orders, and finish the deferred erasures whose holds have ended.

    Every command calls this at startup and rarely finds anything, so `replay` is imported only when it is needed.
    """
    if workspace.is_read_only:
        return
    for journal_path, journal in iter_abandoned_journals(workspace):
        from demorphctl.erasure.replay import replay_journal

        log.warning("Finishing an erasure that was interrupted.")
        replay_journal(workspace, journal)
        journal_path.unlink()

    with workspace.read_transaction() as connection:
        order_paths = list_unapplied_orders(workspace, connection)
        has_deferred_erasures = connection.scalar(select(deferred_erasures.c.id).limit(1)) is not None
    # A running erasure writes its order before it commits, and keeps its journal until after that.
    if order_paths and not any(workspace.home.glob(f"{ERASURE_JOURNAL_PREFIX}*")):
        from demorphctl.erasure.replay import replay_orders

        replay_orders(workspace)
    if has_deferred_erasures:
        from demorphctl.erasure.replay import finish_deferred_erasures

        finish_deferred_erasures(workspace)
