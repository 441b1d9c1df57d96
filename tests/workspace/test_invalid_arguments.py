"""Invalid arguments and a broken environment cause no data loss, no leak and no traceback."""

import os
import signal
import sqlite3
import subprocess
import sys
import threading

import psutil
import pytest

from demorphctl import api
from demorphctl.cases.context import ContextCache
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import copy_photo


@pytest.mark.parametrize("name", ["casework.db", "casework.db-wal", "settings.toml", "batches/sample.csv", "cases/x"])
def test_export_cannot_overwrite_a_workspace_file(workspace, tmp_path, name):
    (tmp_path / "file_link").symlink_to(workspace.home / name)
    (tmp_path / "directory_link").symlink_to(workspace.home)
    for path in (workspace.home / name, tmp_path / "file_link", tmp_path / "directory_link" / name):
        with pytest.raises(api.DemorphError, match="own files"):
            api.write_report(workspace, path)


def test_reserved_or_misleading_output_path_is_rejected(populated_cli, tmp_path):
    assert "own files" in populated_cli("results", "--output", populated_cli.home / "casework.db", code=2).stderr
    assert "print that as a PDF" in populated_cli("report", "--output", tmp_path / "case.pdf", code=2).stderr
    assert "ends in .csv" in populated_cli("results", "--output", tmp_path / "all.xlsx", code=2).stderr
    populated_cli("verify")


def test_killed_backup_to_a_mount_point_can_be_repeated(populated_cli, tmp_path):
    mount_point = tmp_path / "backups" / "mount_point"
    (mount_point / "lost+found").mkdir(parents=True)
    inode = mount_point.stat().st_ino  # A mount point cannot be renamed or replaced.
    populated_cli.with_faults(kill_at=["rename", 5])("backup", mount_point, code=-signal.SIGKILL)
    assert list(mount_point.parent.iterdir()) == [mount_point]
    assert (mount_point / "UNFINISHED-BACKUP.txt").exists()
    assert "no workspace" in populated_cli("status", "--home", mount_point, code=3).stderr
    populated_cli("backup", mount_point)
    populated_cli("verify", "--home", mount_point)
    assert mount_point.stat().st_ino == inode
    assert not (mount_point / "UNFINISHED-BACKUP.txt").exists()
    assert "not empty" in populated_cli("backup", mount_point, code=2).stderr


@pytest.mark.parametrize(
    "command", [("gallery", "remove"), ("results", "--case"), ("hold", "--reason", "r", "--subject")]
)
def test_argument_with_invalid_encoding_is_rejected(populated_cli, command):
    assert "not text" in populated_cli(*command, os.fsdecode(b"a\xff"), code=2).stderr


@pytest.mark.parametrize(
    ("redirection", "expected_exit_code"), [(">&-", 6), (">/dev/full", 6), ("| true", 0), ("2>&- >/dev/null", 0)]
)
def test_unwritable_output_stream_causes_no_traceback(populated_cli, redirection, expected_exit_code):
    script = f'"$0" -m demorphctl results --format json {redirection}'
    result = subprocess.run(["sh", "-c", script, sys.executable], env=populated_cli.env, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    assert "Exception" not in result.stderr
    assert result.returncode == expected_exit_code


def test_doctor_reports_a_conflicting_or_broken_runtime(populated_cli, tmp_path):
    assert f"sqlite {sqlite3.sqlite_version}" in populated_cli("doctor").stdout
    for name in ("onnxruntime", "onnxruntime-gpu"):
        metadata_directory = tmp_path / "site" / f"{name.replace('-', '_')}-1.0.dist-info"
        metadata_directory.mkdir(parents=True)
        (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    broken_cli = populated_cli.with_env(PYTHONPATH=tmp_path / "site")
    assert "are both installed" in broken_cli("doctor", code=7).stdout
    (tmp_path / "site" / "onnxruntime.py").touch()  # Simulates uninstalling only one of the two.
    assert "missing or broken" in broken_cli("doctor", code=7).stdout
    assert "pip uninstall" in broken_cli("calibrate", code=5).stderr


def test_old_snapshots_are_unmapped(workspace, tmp_path):
    context_cache = ContextCache(workspace)
    for index in range(3):
        context_cache.get_prepared_context()
        api.enrol(workspace, [copy_photo(tmp_path / f"{index}.jpg", SAMPLE_DIRECTORY / "live" / "S043.jpg")])
        api.remove_subjects(workspace, {f"S03{index}"})
    context_cache.get_prepared_context()
    cache_directory = str(workspace.home / "cache")
    mappings = psutil.Process().memory_maps()
    mapped_paths = {mapping.path for mapping in mappings if mapping.path.startswith(cache_directory)}
    assert len(mapped_paths) == 3
    assert all(map(os.path.exists, mapped_paths))


def test_commit_waits_for_a_checkpoint(workspace):
    """Another process may run a checkpoint at the end of its commit, after SQLite has released the write lock."""
    events = []

    def commit_transaction():
        with workspace.write_transaction():
            events.append("commit")

    with workspace.database.lock_checkpoints():
        writer = threading.Thread(target=commit_transaction)
        writer.start()
        writer.join(0.3)
        events.append("checkpoint")
    writer.join()
    assert events == ["checkpoint", "commit"]
