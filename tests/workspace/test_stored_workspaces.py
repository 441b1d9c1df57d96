"""Workspaces that earlier releases stored, and the example script in the API's manual."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from demorphctl import api
from demorphctl.web.accounts import authenticate
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH, create_batch_directory, find_files_containing

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures"
API_MANUAL_PATH = Path(__file__).parents[2] / "docs" / "api.md"


def read_calibration_records(cli):
    with closing(sqlite3.connect(cli.home / "casework.db")) as database:
        return [json.loads(record) for (record,) in database.execute("select record from calibrations")]


@pytest.mark.parametrize("archive", sorted(FIXTURES_DIRECTORY.glob("workspace-*.zip")), ids=lambda path: path.stem)
def test_stored_workspace_verifies_after_finishing_its_queued_task(cli, archive):
    shutil.unpack_archive(archive, cli.home)
    head = cli("verify").stdout.strip()
    stored_verdicts = cli.read_verdicts()
    candidates = stored_verdicts[MORPH_PATH.name]["candidates"]
    assert [candidate["subject"] for candidate in candidates] == [APPLICANT_ID, HIDDEN_ID]
    assert [candidate["role"] for candidate in candidates] == ["applicant", "lead"]
    assert next(iter(stored_verdicts)) == MORPH_PATH.name
    assert "One lead." in cli("report", "--output", "-").stdout
    assert len(stored_verdicts) == 3
    assert cli.get_status()["waiting"] == 1

    cli("worker", "--drain")
    verdicts = cli.read_verdicts()
    assert verdicts.pop("photo-03.jpg")["face"]
    assert verdicts == stored_verdicts
    # Recalibration keeps the configured rate.
    assert {record["false_lead_rate"] for record in read_calibration_records(cli)} == {0.05}
    assert "37 erased earlier" in cli("gallery", "add", SAMPLE_DIRECTORY / "gallery").stderr
    cli("verify", "--head", head)


def test_workspace_of_0_2_0_keeps_its_metadata_findings_holds_and_users(cli):
    shutil.unpack_archive(FIXTURES_DIRECTORY / "workspace-0.2.0.zip", cli.home)
    result = cli.read_verdicts()[MORPH_PATH.name]
    assert result["office_data"]["case"] == {"name": "corrected"}
    assert result["finding"] == "confirmed"
    with api.Workspace.open(cli.home) as workspace:
        assert [hold.reason for hold in api.list_holds(workspace)] == ["A prosecution"]
        assert authenticate(workspace, "examiner", "a stored password")


def test_erasure_removes_the_mean_embedding_from_a_legacy_calibration(cli):
    shutil.unpack_archive(FIXTURES_DIRECTORY / "workspace-0.1.0.zip", cli.home)
    (record,) = read_calibration_records(cli)
    mean_fragment = record["space"]["mean"][:64].encode()
    assert find_files_containing(cli.home, mean_fragment)
    cli("gallery", "remove", HIDDEN_ID)
    assert not find_files_containing(cli.home, mean_fragment)
    cli("verify")


def test_upgrade_does_not_log_a_valid_digest_for_an_altered_portrait(cli):
    shutil.unpack_archive(FIXTURES_DIRECTORY / "workspace-0.1.0.zip", cli.home)
    with closing(sqlite3.connect(cli.home / "casework.db")) as database, database:
        database.execute("update portraits set subject = 'S099' where subject = ?", [HIDDEN_ID])
    assert "has been altered" in cli("worker", "--drain", code=7).stderr
    assert "S099" in cli("verify", code=7).stderr


def test_example_script_in_the_manual_runs(populated_cli, tmp_path):
    (script,) = re.findall(r"(?s)```python\n(.*?)```", API_MANUAL_PATH.read_text())
    (tmp_path / "workspace").symlink_to(populated_cli.home)
    (tmp_path / "portraits").symlink_to(SAMPLE_DIRECTORY / "gallery")
    create_batch_directory(tmp_path / "flagged", 2)
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["photo-01.jpg", "photo-02.jpg"]
