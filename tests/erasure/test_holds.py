"""A legal hold protects all data of its case, and an erasure reports what it skipped."""

import pytest

from demorphctl import api
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH, copy_photo, find_files_containing

MORPH_FILE = f"flagged/{MORPH_PATH.name}"


def test_held_case_is_not_erased_until_it_is_released(workspace, populated_cli):
    cli = populated_cli
    verdict = cli.read_verdicts()[MORPH_FILE]
    case_id = verdict["case_id"]
    ranked_ids = [entry["subject"] for entry in verdict["probes"]["photo"]]
    uninvolved_id = next(subject for subject in ranked_ids if subject not in (APPLICANT_ID, HIDDEN_ID))
    cli("hold", "--case", case_id, code=2)
    cli("hold", "--case", case_id, "--reason", "Prosecution 12/27")
    assert "Prosecution 12/27" in cli("hold").stdout

    assert f"legal hold: {case_id}" in cli("purge", "-q", "--older-than", 0).stderr
    stderr = cli("gallery", "remove", HIDDEN_ID, uninvolved_id).stderr
    assert "Erased 1 portrait" in stderr
    assert f"legal hold: {HIDDEN_ID}" in stderr
    assert f"`release`: {case_id}" in stderr
    portrait_id = next(record.portrait for record in api.list_portraits(workspace) if record.subject == APPLICANT_ID)
    assert api.remove_portraits(workspace, [portrait_id]).held_subjects == [APPLICANT_ID]
    assert cli.read_verdicts() == {MORPH_FILE: verdict}
    assert list(api.Verification(workspace).faults()) == []

    assert "a legal hold had postponed" in cli("release", "--case", case_id).stderr
    assert find_files_containing(workspace.home, f'"{HIDDEN_ID}"'.encode(), f'"{uninvolved_id}"'.encode()) == []
    assert HIDDEN_ID not in cli("gallery", "list").stdout
    assert "Erased 0 portraits" in cli("gallery", "remove", HIDDEN_ID, uninvolved_id).stderr
    assert len(api.purge(workspace, api.Selection(cases=[case_id])).cases) == 1
    assert find_files_containing(workspace.home, b"Prosecution") == []
    assert list(api.Verification(workspace).faults()) == []


def test_held_subject_protects_their_cases_while_any_reason_remains(workspace):
    for reason in ("Leeds", "York"):
        api.hold(workspace, reason, subject=HIDDEN_ID)
    with pytest.raises(api.DemorphError, match="held for 2 reasons"):
        api.release(workspace, subject=HIDDEN_ID)
    api.release(workspace, subject=HIDDEN_ID, reason="York")
    case_ids = sorted(verdict.case_id for verdict in api.read_verdicts(workspace) if HIDDEN_ID in verdict.leads)
    assert case_ids
    assert api.purge(workspace, api.Selection("sample")).held == case_ids
    assert api.remove_subjects(workspace, [APPLICANT_ID]).held_subjects == [APPLICANT_ID]


def test_repeated_release_does_not_end_another_hold(workspace, populated_cli):
    case_id = next(api.read_verdicts(workspace)).case_id
    for reason in ("Leeds", "York"):
        api.hold(workspace, reason, case=case_id)
    populated_cli("release", "--case", case_id, "--reason", "York")
    assert "no such hold" in populated_cli("release", "--case", case_id, "--reason", "York", code=2).stderr
    assert api.purge(workspace, api.Selection(cases=[case_id])).held == [case_id]


def test_postponed_erasure_spares_a_later_enrolment_of_the_id(workspace, populated_cli, tmp_path):
    verdict = populated_cli.read_verdicts()[MORPH_FILE]
    bystander_id = verdict["probes"]["photo"][-1]["subject"]
    api.hold(workspace, "Leeds", case=verdict["case_id"])
    assert api.remove_subjects(workspace, [bystander_id]).held_cases == [verdict["case_id"]]
    api.enrol(workspace, [copy_photo(tmp_path / f"{bystander_id}.jpg", SAMPLE_DIRECTORY / "live" / "S043.jpg")])
    populated_cli("release", "--case", verdict["case_id"])
    assert populated_cli.read_verdicts()[MORPH_FILE]["probes"]["photo"][-1]["subject"] == "[erased]"
    assert bystander_id in [portrait.subject for portrait in api.list_portraits(workspace)]
