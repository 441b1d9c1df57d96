"""An application keeps its identity through corrections, repeated case numbers and erasures."""

import json
import os
import threading
import time

import pytest

from demorphctl import api
from demorphctl.inputs.limits import MAX_FILE_BYTES
from tests.photos import APPLICANT_ID, HIDDEN_ID, PAST_TIMESTAMP, copy_photo
from tests.records import decide_waiting_cases, submit_and_decide, write_manifest


def list_versions(workspace, label):
    return list(api.read_verdicts(workspace, api.Selection(cases=[label]), history=True))


def test_repeated_case_number_is_neither_purged_nor_released(workspace, populated_cli, tmp_path):
    for night, applicant in (("monday", "S001"), ("tuesday", "S002")):
        submit_and_decide(workspace, tmp_path / f"{night}.csv", (copy_photo(tmp_path / night), applicant, "", "1", ""))
    assert "exactly one case" in populated_cli("purge", "--case", "1", code=2).stderr
    monday_hold, tuesday_hold = api.hold(workspace, "Leeds", case="1")
    assert "exactly one case" in populated_cli("release", "--case", "1", code=2).stderr
    for hold in (monday_hold, tuesday_hold):
        api.release(workspace, case=hold.case_id)
    assert "Erased 1 case" in populated_cli("purge", "--case", "1", "--batch", "monday").stderr
    assert [version.batch for version in list_versions(workspace, "1")] == ["tuesday"]


def test_old_manifest_undoes_a_correction_only_with_revert(workspace, populated_cli, tmp_path):
    photo = copy_photo(tmp_path / "a.jpg")
    wrong_id = submit_and_decide(workspace, tmp_path / "1.csv", (photo, "S001", "", "K1", "Ada"))
    wrong_name = submit_and_decide(workspace, tmp_path / "2.csv", (photo, APPLICANT_ID, "", "K1", "Adda"))
    submit_and_decide(workspace, tmp_path / "3.csv", (photo, APPLICANT_ID, "", "K1", "Ada"))
    for manifest in (wrong_id, wrong_name):
        assert "--revert" in populated_cli("submit", "-q", "--manifest", manifest).stderr
    (result,) = api.read_verdicts(workspace, api.Selection(cases=["K1"]))
    assert (result.applicant, result.leads, result.office_data.case) == (APPLICANT_ID, [HIDDEN_ID], {"Name": "Ada"})

    populated_cli("submit", "--manifest", wrong_id, "--revert")
    assert [result.applicant for result in api.read_verdicts(workspace, api.Selection(cases=["K1"]))] == ["S001"]
    assert "Erased 2 cases" in populated_cli("purge", "--case", "K1").stderr


def test_two_erased_applicants_are_not_the_same_applicant(workspace, populated_cli, tmp_path):
    manifests = [
        submit_and_decide(workspace, tmp_path / f"{name}.csv", (copy_photo(tmp_path / name), name, "", "1", ""))
        for name in ("S001", "S002")
    ]
    api.remove_subjects(workspace, ["S001", "S002"])
    for manifest in manifests:
        assert "corrections" not in populated_cli("submit", "--manifest", manifest).stderr
    assert [version.replaced_by for version in list_versions(workspace, "1")] == [None, None]


def test_correction_replaces_only_the_application_with_its_photo(workspace, tmp_path):
    first_photo = copy_photo(tmp_path / "a.jpg")
    second_photo = copy_photo(tmp_path / "b.jpg")
    submit_and_decide(workspace, tmp_path / "monday.csv", (first_photo, "S001", "", "1", ""))
    submit_and_decide(workspace, tmp_path / "tuesday.csv", (second_photo, "S002", "", "1", ""))
    manifest = write_manifest(tmp_path / "tuesday.csv", (second_photo, "S001", "", "1", ""))
    assert api.submit(workspace, manifest=manifest).corrected == 1
    decide_waiting_cases(workspace)
    assert api.submit(workspace, manifest=manifest).corrected == 0


def test_examine_corrects_a_case_under_its_hold(workspace, populated_cli, tmp_path):
    photo = copy_photo(tmp_path / "a.jpg")
    old_id = api.examine(workspace, photo, HIDDEN_ID, case="K1").case_id
    api.hold(workspace, "Leeds", case="K1")
    output = populated_cli("examine", photo, "--applicant", APPLICANT_ID, "--case", "K1", "--format", "json").stdout
    new_id = json.loads(output)[0]["case_id"]
    assert [result.leads for result in api.read_verdicts(workspace, api.Selection(cases=["K1"]))] == [[HIDDEN_ID]]
    assert api.purge(workspace, api.Selection(cases=[new_id])).held == sorted([old_id, new_id])
    with pytest.raises(api.DemorphError, match=f"replaced by {new_id}"):
        api.examine(workspace, photo, HIDDEN_ID, case="K1")
    assert [hold.case_id for hold in api.release(workspace, case=new_id)] == [old_id]


def test_submit_fails_for_each_file_that_it_has_not_stored(populated_cli, tmp_path):
    directory = copy_photo(tmp_path / "in" / "good.jpg").parent
    (directory / "unreadable.jpg").symlink_to("nowhere")
    os.truncate(copy_photo(directory / "large.jpg"), MAX_FILE_BYTES + 1)
    os.utime(directory / "large.jpg", (PAST_TIMESTAMP, PAST_TIMESTAMP))
    is_finished = threading.Event()

    def append_bytes():
        with (directory / "growing.jpg").open("ab", buffering=0) as file:
            while not is_finished.is_set():
                file.write(b"x")
                time.sleep(0.02)

    writer = threading.Thread(target=append_bytes)
    writer.start()
    try:
        stderr = populated_cli("submit", "-q", directory, code=2).stderr
    finally:
        is_finished.set()
        writer.join()
    assert sorted(line.split()[1] for line in stderr.splitlines()) == ["growing.jpg", "large.jpg", "unreadable.jpg"]
    # A file that is known but has no stored copy is reported again.
    assert "large.jpg was not stored" in populated_cli("submit", "-q", directory / "large.jpg", code=2).stderr


def test_api_logs_its_exports(workspace, populated_cli):
    api.read_verdicts(workspace)
    api.list_portraits(workspace)
    entries = [json.loads(line) for line in populated_cli("log", "--json").stdout.splitlines()[-2:]]
    assert [(entry["action"], entry["target"]) for entry in entries] == [
        ("exported", "api:all"),
        ("exported", "portraits:all"),
    ]
