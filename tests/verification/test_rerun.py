"""`verify --rerun` checks a verdict against the gallery and the calibration of its day."""

import pytest

from demorphctl import api
from demorphctl.calibration.store import read_calibration, store_calibration
from demorphctl.cases.case import read_case
from demorphctl.cases.context import ContextCache
from demorphctl.cases.examination import examine_case, read_case_files
from demorphctl.cases.verdict_store import store_case_result
from demorphctl.workspace.state import read_state
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, copy_photo, write_csv_file
from tests.records import LIVE_DIRECTORY


def get_morph_case_id(workspace):
    return api.cases_with_lead(workspace, HIDDEN_ID)[0].case_id


def test_verdicts_are_reproduced_after_enrolment_correction_and_calibration(workspace, populated_cli, tmp_path):
    rows = [(LIVE_DIRECTORY / "S043.jpg", "new"), (SAMPLE_DIRECTORY / "gallery" / f"{HIDDEN_ID}.jpg", "renamed")]
    api.enrol(workspace, [write_csv_file(tmp_path / "people.csv", ("file", "subject"), *rows)])
    assert [record.subject for record in api.list_portraits(workspace, replaced=True) if record.replaced_at] == [
        HIDDEN_ID
    ]
    with workspace.write_transaction() as connection:
        calibration = read_calibration(connection, read_state(connection))
        store_calibration(workspace, connection, calibration.model_copy(update={"thresholds": {}}))
    assert "same result: 12 cases" in populated_cli("verify", "--rerun").stderr


@pytest.mark.parametrize(("later_change", "score_change"), [("enrolment", 0.05), ("erasure", 10)])
def test_changed_score_is_reported(workspace, populated_cli, later_change, score_change):
    with workspace.read_transaction() as connection:
        case = read_case(connection, get_morph_case_id(workspace))
    result = examine_case(case, read_case_files(workspace, case), ContextCache(workspace).get_context())
    result.verdict.candidates[1].score += score_change
    with workspace.write_transaction() as connection:
        store_case_result(workspace, connection, result)
    if later_change == "enrolment":
        api.enrol(workspace, [LIVE_DIRECTORY / "S043.jpg"])
    else:
        api.remove_subjects(workspace, ["S040"])
    stderr = populated_cli("verify", "--case", case.id, code=7).stderr
    assert "comes out differently" in stderr
    assert f"was {result.verdict.candidates[1].score}" in stderr


def test_leads_are_checked_approximately_after_a_bystander_is_erased(workspace, populated_cli):
    api.remove_subjects(workspace, ["S040"])
    assert "approximately" in populated_cli("verify", "--rerun").stderr
    case_id = get_morph_case_id(workspace)
    api.remove_subjects(workspace, [HIDDEN_ID])
    assert "no case could be run again" in populated_cli("verify", "--case", case_id, code=7).stderr


def test_sound_cold_case_passes(workspace, populated_cli, tmp_path):
    api.remove_subjects(workspace, [HIDDEN_ID])
    api.purge(workspace, api.Selection("sample"))
    case_id = api.examine(workspace, copy_photo(tmp_path / "a.jpg"), APPLICANT_ID).case_id
    api.enrol(workspace, [SAMPLE_DIRECTORY / "gallery"], allow_erased=True)
    api.work(workspace)
    assert next(api.read_verdicts(workspace)).cold_case
    api.enrol(workspace, [LIVE_DIRECTORY / "S043.jpg"])
    assert "same result: 1 case." in populated_cli("verify", "--case", case_id).stderr
