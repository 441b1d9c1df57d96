"""Erased data remains in no file of the workspace, and is not imported again."""

import signal
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import select

from demorphctl import api
from demorphctl.db.schema import portraits, templates
from demorphctl.integrity.record_digests import select_records
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH, copy_photo, find_files_containing

MORPH_FILE = f"flagged/{MORPH_PATH.name}"


def test_removed_subject_leaves_no_portrait_template_reconstruction_or_id(populated_cli):
    cli = populated_cli
    with api.Workspace.open(cli.home) as workspace, workspace.read_transaction() as connection:
        query = select_records(portraits).where(portraits.c.subject.in_([APPLICANT_ID, HIDDEN_ID]))
        portrait_rows = connection.execute(query).all()
    verdict = cli.read_verdicts()[MORPH_FILE]
    reconstruction = (cli.home / verdict["images"]["face_hidden"]["path"]).read_bytes()
    stored_fragments = [reconstruction[-200:], HIDDEN_ID.encode("utf-32-le")]
    for row in portrait_rows:
        stored_fragments += [row.template[:64], row.face[5000:5064], row.sha256.encode()]
    for fragment in stored_fragments:
        assert find_files_containing(cli.home, fragment)
    id_fragments = [f'"{HIDDEN_ID}"'.encode(), f",{HIDDEN_ID},".encode()]

    assert "no subject S999" in cli("gallery", "remove", HIDDEN_ID, "S999", code=2).stderr
    assert "Would erase 2 portraits" in cli("gallery", "remove", HIDDEN_ID, APPLICANT_ID, "--dry-run").stderr
    assert cli.get_status()["subjects"] == 40
    # An idle connection, such as a worker's, prevents SQLite from deleting its write-ahead log on exit.
    with closing(sqlite3.connect(cli.home / "casework.db")) as idle_connection:
        idle_connection.execute("select * from state").fetchall()
        cli.with_faults(kill_at=["commit", 1])("gallery", "remove", HIDDEN_ID, APPLICANT_ID, code=-signal.SIGKILL)
        assert verdict["case_id"] in cli("results", "--subject", "[erased]").stdout
        assert find_files_containing(cli.home, *stored_fragments, *id_fragments) == []
    assert cli.read_verdicts()[MORPH_FILE]["applicant"] == "[erased]"
    assert "[erased]" in (cli.home / "batches" / "sample.csv").read_text()
    cli("verify")

    assert "2 erased earlier" in cli("gallery", "add", SAMPLE_DIRECTORY / "gallery").stderr
    assert "Enrolled 2 portraits" in cli("gallery", "add", SAMPLE_DIRECTORY / "gallery", "--allow-erased").stderr


def test_removal_does_not_log_a_valid_digest_for_an_altered_verdict(populated_cli):
    with closing(sqlite3.connect(populated_cli.home / "casework.db")) as database, database:
        database.execute("update verdicts set record = replace(record, 'photo-02', 'photo-20')")
    assert "has been altered" in populated_cli("gallery", "remove", APPLICANT_ID, code=7).stderr
    populated_cli("verify", code=7)


def test_purged_case_leaves_no_evidence_verdict_or_row(populated_cli):
    cli = populated_cli
    verdict = cli.read_verdicts()[MORPH_FILE]
    image_paths = [MORPH_PATH, SAMPLE_DIRECTORY / "live" / f"{APPLICANT_ID}.jpg"]
    image_paths += [cli.home / image["path"] for image in verdict["images"].values()]
    fragments = [MORPH_PATH.name.encode(), verdict["sha256"].encode()]
    fragments += [path.read_bytes()[-200:] for path in image_paths]
    cli("purge", code=2)
    cli("purge", "--case", "no-such-case", code=2)
    assert "Erased 0 cases" in cli("purge", "--older-than", 1).stderr
    assert MORPH_FILE in cli("purge", "--case", verdict["case_id"], "--dry-run").stdout
    for fragment in fragments:
        assert find_files_containing(cli.home, fragment)

    cli("purge", "--case", verdict["case_id"])
    assert find_files_containing(cli.home, *fragments) == []
    assert len((cli.home / "batches" / "sample.csv").read_text().splitlines()) == 12
    assert "1 erased earlier" in cli("submit", "--manifest", SAMPLE_DIRECTORY / "manifest.csv").stderr
    assert "1 new case" in cli("submit", "--manifest", SAMPLE_DIRECTORY / "manifest.csv", "--allow-erased").stderr
    cli("verify")

    assert "Erased 12 cases" in cli("purge", "--older-than", 0).stderr
    for directory_name in ("evidence", "cases", "batches"):
        assert [path for path in (cli.home / directory_name).rglob("*") if path.is_file()] == []
    cli("verify")


def test_removal_permanently_redacts_every_case_that_may_show_the_subject(workspace, populated_cli, tmp_path):
    live_capture_path = SAMPLE_DIRECTORY / "live" / "S043.jpg"
    # This case is decided before the subject is enrolled, so its verdict does not contain the subject's id.
    early_verdict = api.examine(workspace, copy_photo(tmp_path / "a.jpg"), reference=live_capture_path)
    api.enrol(workspace, [copy_photo(tmp_path / "enrolled-later.jpg", live_capture_path)])
    (lead_verdict,) = (verdict for verdict in api.read_verdicts(workspace) if verdict.leads == ["S007"])
    api.review(workspace, lead_verdict.case_id, "rejected", "Not Mr Private.")
    with workspace.read_transaction() as connection:
        template = connection.scalar(select(templates.c.live).where(templates.c.id == early_verdict.case_id))

    case_ids = api.remove_subjects(workspace, ["enrolled-later", "S007"]).cases
    assert {early_verdict.case_id, lead_verdict.case_id} <= set(case_ids)
    redacted_verdicts = populated_cli.read_verdicts("--subject", "[erased]").values()
    assert sorted(verdict["case_id"] for verdict in redacted_verdicts) == case_ids

    api.retry(workspace, api.Selection(cases=case_ids))
    api.work(workspace)
    api.search(workspace, MORPH_PATH)
    verdict_history = api.read_verdicts(workspace, api.Selection(cases=case_ids), history=True)
    assert not any(image.generated for verdict in verdict_history for image in verdict.images.values())
    assert find_files_containing(workspace.home, template[:64], b"Mr Private") == []
    assert list(api.Verification(workspace).faults()) == []


@pytest.mark.parametrize("commit_number", [1, 2], ids=["before its commit", "after its commit"])
def test_killed_erasure_is_resumed_by_the_next_command(populated_cli, commit_number):
    cli = populated_cli
    cli.with_faults(kill_at=["commit", commit_number])("gallery", "remove", HIDDEN_ID, code=-signal.SIGKILL)
    assert "erasure was interrupted" in cli("status", "--check", code=7).stderr
    assert "Finishing an erasure" in cli("purge", "--older-than", 365).stderr
    status = cli.get_status()
    assert status["subjects"] == 39
    assert not status["problems"]
    assert find_files_containing(cli.home, HIDDEN_ID.encode() + b'"', HIDDEN_ID.encode() + b",") == []
    cli("verify")
