"""A backup is consistent and keeps its format. An upgrade says so, loses nothing, and leaves a way back."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic import command
from sqlalchemy import make_url, text

from demorphctl import api
from demorphctl.cases.applications import read_versions
from demorphctl.db.upgrade import upgrade_schema
from demorphctl.integrity.audit_log import log_access_event
from demorphctl.workspace import backup, copying
from demorphctl.workspace.settings import SETTINGS_FILE, read_settings, render_settings_file
from tests.photos import APPLICANT_ID, HIDDEN_ID, copy_photo, find_files_containing
from tests.records import decide_waiting_cases, submit_and_decide

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures"


def dump_database(workspace_directory):
    with closing(sqlite3.connect(workspace_directory / "casework.db")) as database:
        return list(database.iterdump())


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_backup_keeps_the_format_and_upgrade_keeps_a_copy(cli, tmp_path, release):
    shutil.unpack_archive(FIXTURES_DIRECTORY / f"workspace-{release}.zip", cli.home)
    released_dump = dump_database(cli.home)
    assert "older format" in cli("backup", tmp_path / "backup").stderr
    dump = dump_database(cli.home)
    assert dump_database(tmp_path / "backup") == dump
    (added_statement,) = set(dump) ^ set(released_dump)
    assert "backup:all" in added_statement

    assert "Upgraded" in cli("retry", "-q").stderr
    rollback_directory = cli.home / "before-upgrade"
    assert dump_database(rollback_directory) == dump
    cli("verify", "--home", shutil.copytree(rollback_directory, tmp_path / "rolled-back"))
    assert "current format" in cli("upgrade").stderr

    assert "Deleted" in cli("gallery", "remove", "S015").stderr
    assert find_files_containing(cli.home, b'"S015"') == []


def test_upgrade_joins_the_versions_of_a_corrected_application(cli):
    shutil.unpack_archive(FIXTURES_DIRECTORY / "corrections-0.2.0.zip", cli.home)
    cli("verify")
    with api.Workspace.open(cli.home) as workspace:
        (result,) = api.read_verdicts(workspace, api.Selection(cases=["K1"]))
        with workspace.read_transaction() as connection:
            versions = read_versions(connection, result.case_id)
        assert [version.applicant for version in versions] == ["S010-mistyped", "S015", APPLICANT_ID]
        assert result.finding == "confirmed"
        # The hold was placed on the first version.
        assert len(api.purge(workspace, api.Selection(cases=["K1"])).held) == 3
        assert api.remove_subjects(workspace, [APPLICANT_ID]).held_subjects == [APPLICANT_ID]
    cli("release", "--case", "K1")
    assert find_files_containing(cli.home, b"Ada Example", b"mistyped") == []
    cli("verify")


def test_stored_workspace_of_format_3_finishes_its_deferred_erasure(cli):
    shutil.unpack_archive(FIXTURES_DIRECTORY / "workspace-format-3.zip", cli.home)
    assert "had postponed" in cli("release", "--case", "A-1").stderr
    assert find_files_containing(cli.home, f'"{HIDDEN_ID}"'.encode()) == []
    assert "Erased 2 cases" in cli("purge", "--case", "A-1").stderr
    cli("verify")


def test_postgres_workspace_is_upgraded_only_on_request(cli, postgres, monkeypatch):
    cli.home.mkdir()
    (cli.home / SETTINGS_FILE).write_text(render_settings_file(postgres.create_database()))
    upgrade = command.upgrade
    monkeypatch.setattr(command, "upgrade", lambda config, _: upgrade(config, "0002"))
    with api.Workspace(cli.home, read_settings(cli.home)) as workspace, workspace.write_transaction() as connection:
        upgrade_schema(connection, workspace.queue)
    assert "pg_dump" in cli("hold", code=3).stderr
    assert "Upgraded" in cli("upgrade").stderr
    cli("hold")


def test_backup_verifies_if_a_batch_finishes_while_it_is_copied(workspace, populated_cli, tmp_path, monkeypatch):
    submit_and_decide(workspace, tmp_path / "night.csv", (copy_photo(tmp_path / "a.jpg"), APPLICANT_ID, "", "K1", ""))
    api.retry(workspace, api.Selection(cases=["K1"]))
    connect = sqlite3.connect

    def finish_batch_and_connect(path, **options):
        """Decide the case twice between the backup's snapshot and its copy of the files."""
        monkeypatch.setattr(copying.sqlite3, "connect", connect)
        decide_waiting_cases(workspace)
        api.retry(workspace, api.Selection(cases=["K1"]))
        decide_waiting_cases(workspace)
        return connect(path, **options)

    monkeypatch.setattr(copying.sqlite3, "connect", finish_batch_and_connect)
    backup.back_up(workspace, tmp_path / "backup")
    assert next(api.read_verdicts(workspace, api.Selection(cases=["K1"]))).run == 3
    populated_cli("verify", "--home", tmp_path / "backup")
    assert populated_cli.read_verdicts("--home", tmp_path / "backup", "--case", "K1").popitem()[1]["run"] == 1


def test_concurrent_writers_under_a_repeatable_read_default(postgres_cli):
    url = postgres_cli.variables["DEMORPHCTL_DATABASE"]
    with api.Workspace.open(postgres_cli.home, database=url) as workspace, workspace.write_transaction() as connection:
        connection.execute(
            text(f"alter database {make_url(url).database} set default_transaction_isolation = 'repeatable read'")
        )
    with api.Workspace.open(postgres_cli.home, database=url) as workspace, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: log_access_event(workspace, "exported", "test:all"), range(100)))
    postgres_cli("verify")
