"""`verify` and `log`."""

import json
import logging
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from demorphctl.cli.console import print_records, show_progress_bars
from demorphctl.cli.context import build_selection, open_workspace
from demorphctl.cli.options import AsJson, Home, Quiet
from demorphctl.errors import IntegrityError
from demorphctl.text import format_count

if TYPE_CHECKING:
    from demorphctl.cases.case import Selection
    from demorphctl.workspace.workspace import Workspace

log = logging.getLogger(__name__)
app = typer.Typer()

LOG_COLUMNS = ("entry", "time", "operator", "action", "target")
MAX_LISTED_LEFTOVERS = 5


@app.command("verify")
def verify_workspace(
    head: Annotated[str | None, typer.Option(metavar="HASH", help="An earlier head, which must be in the log.")] = None,
    rerun: Annotated[bool, typer.Option("--rerun", help="Also examine the cases again, and compare.")] = False,
    batches: Annotated[list[str] | None, typer.Option("--batch", metavar="NAME", help="Run this batch again.")] = None,
    cases: Annotated[list[str] | None, typer.Option("--case", metavar="ID", help="Run this case again.")] = None,
    quiet: Quiet = False,
    home: Home = None,
) -> None:
    """Check the audit log, evidence, verdicts, gallery and models, and print the head hash to keep elsewhere."""
    from demorphctl.verification.verifier import Verification

    should_rerun = bool(rerun or batches or cases)
    violation_count = 0
    rerun_counts = Counter[str]()
    with open_workspace(home, quiet=quiet, resume_erasures=False) as workspace, show_progress_bars() as progress:
        verification = Verification(workspace, progress)
        for violation in verification.faults(head):
            log.error("%s", violation)
            violation_count += 1
        if should_rerun and not violation_count:
            rerun_counts = _log_rerun_results(workspace, build_selection(batches, cases))
            violation_count += rerun_counts["different"]

    if verification.leftover_files:
        log.warning(
            "%s of a running or killed command, which nothing reads: %s",
            format_count(len(verification.leftover_files), "file"),
            " ".join(map(str, verification.leftover_files[:MAX_LISTED_LEFTOVERS])),
        )
    if rerun_counts["close"]:
        log.warning(
            "Only the leads' scores were compared, approximately, as the gallery of their day is not whole: %s.",
            format_count(rerun_counts["close"], "case"),
        )
    if rerun_counts["not comparable"]:
        log.warning(
            "Not run again, because of a crash, another model or an erasure: %s.",
            format_count(rerun_counts["not comparable"], "case"),
        )
    if violation_count:
        violations = format_count(violation_count, "fault")
        raise IntegrityError(f"Verification failed, with {violations}: restore from a backup what was changed.")
    if should_rerun and not rerun_counts["same"] and not rerun_counts["close"]:
        raise IntegrityError(
            "The records are intact, but no case could be run again: `retry` gives it today's verdict."
        )
    checked = ", ".join(f"{count:,} {kind}" for kind, count in verification.checked_counts.items())
    log.info("Intact: %s, and the models.", checked)
    print(verification.head)


def _log_rerun_results(workspace: Workspace, selection: Selection) -> Counter[str]:
    """Rerun the cases in `selection`, log each difference, and return the number of cases with each result."""
    from demorphctl.verification.rerun import rerun_cases

    counts = Counter[str]()
    for verdict, result, detail in rerun_cases(workspace, selection):
        counts[result] += 1
        if result == "different":
            log.error("Case %s (%s) comes out differently: %s.", verdict.case_id, verdict.file, detail)
    log.info("Ran again with the same result: %s.", format_count(counts["same"], "case"))
    return counts


@app.command("log")
def show_log(as_json: AsJson = False, home: Home = None) -> None:
    """Print the audit log: who did what, and when. With --json, whole entries, one a line."""
    from demorphctl.integrity.audit_log import iter_audit_entries

    with open_workspace(home) as workspace, workspace.read_transaction() as connection:
        entries = iter_audit_entries(connection)
        if as_json:
            for entry in entries:
                print(json.dumps(entry._asdict()))
        else:
            print_records(LOG_COLUMNS, entries)
