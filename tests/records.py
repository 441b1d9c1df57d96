"""Helpers that submit manifest rows, decide cases in this process, and read archives."""

import io
import zipfile
from functools import partial
from pathlib import Path

from demorphctl import api
from demorphctl.cases.case import read_case, read_cases
from demorphctl.cases.context import ContextCache
from demorphctl.cases.examination import examine_case, read_case_files
from demorphctl.cases.export import publish_batches
from demorphctl.cases.verdict_store import store_case_result
from demorphctl.db.schema import cases
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import write_csv_file

MANIFEST_HEADERS = ("file", "applicant", "reference", "case", "Name")
LIVE_DIRECTORY = SAMPLE_DIRECTORY / "live"


def write_manifest(path: Path, *rows) -> Path:
    return write_csv_file(path, MANIFEST_HEADERS, *rows)


def decide_waiting_cases(workspace, contexts=None):
    """Examine each waiting case as a worker does, without the seconds that starting one takes."""

    def store_result(connection, case, result):
        workspace.queue.cancel_job(connection, case.id)
        store_case_result(workspace, connection, result)

    contexts = contexts or ContextCache(workspace)
    with workspace.read_transaction() as connection:
        waiting_cases = read_cases(connection, cases.c.waiting_since.is_not(None))
    for waiting_case in waiting_cases:
        contexts.compute_and_store(
            partial(read_case, case_id=waiting_case.id),
            lambda context, case: examine_case(case, read_case_files(workspace, case), context),
            store_result,
        )
    publish_batches(workspace)


def submit_and_decide(workspace, manifest_path: Path, *rows, contexts=None) -> Path:
    api.submit(workspace, manifest=write_manifest(manifest_path, *rows))
    decide_waiting_cases(workspace, contexts)
    return manifest_path


def enrol_sample_names(workspace, directory: Path):
    """Give each subject of the sample the metadata `Name of ID`."""
    rows = [(path, path.stem, f"Name of {path.stem}") for path in (SAMPLE_DIRECTORY / "gallery").iterdir()]
    api.enrol(workspace, [write_csv_file(directory / "names.csv", ("file", "subject", "Name"), *rows)])


def read_archive(source: Path | io.BytesIO) -> dict[str, bytes]:
    with zipfile.ZipFile(source) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
