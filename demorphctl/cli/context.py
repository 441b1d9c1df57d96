"""Turn the shared command-line options into a `Workspace` and a `Selection`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from demorphctl.cli.log_config import configure_logging
from demorphctl.errors import InputError, IntegrityError

if TYPE_CHECKING:
    from demorphctl.cases.case import Selection
    from demorphctl.workspace.workspace import Workspace

log = logging.getLogger(__name__)


def open_workspace(
    home: Path | None, *, quiet: bool = False, resume_erasures: bool = True, **setting_overrides: object
) -> Workspace:
    """Open the workspace at `home` and configure logging from its settings.

    A command that checks the workspace passes `resume_erasures=False`, so that it sees an interrupted erasure.
    """
    from demorphctl.erasure.recovery import finish_erasures
    from demorphctl.workspace.workspace import Workspace

    workspace = Workspace.open(home, **setting_overrides)
    configure_logging(workspace.settings.log_format, quiet=quiet)
    if resume_erasures:
        try:
            finish_erasures(workspace)
        except IntegrityError as error:
            log.error("%s", error)  # Not fatal: the current command may be the one that repairs the workspace.
    return workspace


def build_selection(
    batches: list[str] | None,
    cases: list[str] | None = None,
    subjects: list[str] | None = None,
    since: str | None = None,
    until: str | None = None,
) -> Selection:
    """Build a `Selection` from the options --batch, --case, --subject, --since and --until."""
    from demorphctl.cases.case import Selection
    from demorphctl.inputs.dates import parse_date_range

    if subjects and len(subjects) > 1:
        raise InputError(f"--subject can be given only once, but was given {len(subjects)} times.")
    first_day = None if since is None else parse_date_range(since)[0]
    last_day = None if until is None else parse_date_range(until)[1]
    return Selection(batches, cases or (), subjects[0] if subjects else None, first_day, last_day)
