"""`search`."""

from sqlalchemy import select

from demorphctl import api
from demorphctl.db import schema
from demorphctl.files import hash_file
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH, parse_csv_rows

UNENROLLED_PHOTO = SAMPLE_DIRECTORY / "live" / "S043.jpg"


def read_all_tables(workspace):
    with workspace.read_transaction() as connection:
        return {name: set(connection.execute(select(table))) for name, table in schema.metadata.tables.items()}


def hash_workspace_files(workspace):
    """Return the hash of every file except the database's, by path."""
    paths = (path for path in workspace.home.rglob("*") if path.is_file())
    return {path: hash_file(path) for path in paths if not path.name.startswith("casework.db")}


def test_search_finds_the_hidden_contributor_of_a_past_case(populated_cli):
    photo = SAMPLE_DIRECTORY / "gallery" / f"{HIDDEN_ID}.jpg"
    rows = parse_csv_rows(populated_cli("search", photo, "--format", "csv").stdout)
    assert [(row["kind"], row["role"], row["file"] or row["id"]) for row in rows] == [
        ("subject", "portrait", HIDDEN_ID),
        ("case", "hidden", f"flagged/{MORPH_PATH.name}"),
    ]


def test_search_finds_an_unenrolled_applicant_in_past_cases(workspace):
    appearances = api.search(workspace, UNENROLLED_PHOTO)
    assert {(appearance.role, appearance.file) for appearance in appearances} == {
        ("photo", "flagged/photo-10.jpg"),
        ("live_photo", "flagged/photo-10.jpg"),
    }


def test_search_for_a_morph_finds_both_contributors(workspace):
    assert {APPLICANT_ID, HIDDEN_ID} <= {appearance.id for appearance in api.search(workspace, MORPH_PATH)}


def test_search_stores_only_an_audit_entry(workspace):
    api.search(workspace, MORPH_PATH)  # Builds any cache file that is missing.
    tables_before = read_all_tables(workspace)
    files_before = hash_workspace_files(workspace)

    api.search(workspace, UNENROLLED_PHOTO)

    tables_after = read_all_tables(workspace)
    (entry,) = tables_after.pop("audit") - tables_before.pop("audit")
    assert (entry.action, entry.digest) == ("searched", None)
    assert tables_after == tables_before
    assert hash_workspace_files(workspace) == files_before
