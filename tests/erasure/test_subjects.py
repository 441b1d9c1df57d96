"""Removal reaches everything of one person, under any id and after a restore, and nothing of anyone else."""

import shutil

import pytest
from sqlalchemy import select

from demorphctl import api
from demorphctl.db.schema import history, templates
from demorphctl.integrity.record_digests import delete_rows, read_verified_rows, upsert_rows
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH, copy_photo, find_files_containing, write_csv_file
from tests.records import LIVE_DIRECTORY, submit_and_decide


def test_removing_a_bystander_erases_only_their_id(workspace, populated_cli):
    results = list(api.read_verdicts(workspace))
    involved_ids = {subject_id for result in results for subject_id in result.involved_subject_ids}
    result = next(result for result in results if result.candidates[-1].subject not in involved_ids)
    bystander_id = result.candidates[-1].subject
    api.review(workspace, result.case_id, "rejected", "The ears differ.")
    assert "may show them" not in populated_cli("gallery", "remove", bystander_id).stderr

    (redacted,) = api.read_verdicts(workspace, api.Selection(cases=[result.case_id]))
    assert redacted.candidates[-1].subject == "[erased]"
    assert redacted.images == result.images
    assert find_files_containing(workspace.home, b"The ears differ.")
    assert find_files_containing(workspace.home, f'"{bystander_id}"'.encode()) == []
    assert list(api.Verification(workspace).faults()) == []


def test_removal_reaches_the_version_with_a_mistyped_id(workspace, populated_cli, tmp_path):
    photo = copy_photo(tmp_path / "a.jpg")
    for applicant_id in ("S010-mistyped", APPLICANT_ID):
        submit_and_decide(workspace, tmp_path / "night.csv", (photo, applicant_id, "", "K1", "Ada Example X0012345"))
    populated_cli("gallery", "remove", APPLICANT_ID)
    assert find_files_containing(workspace.home, b"Ada Example", b"S010-mistyped") == []
    assert list(api.Verification(workspace).faults()) == []


@pytest.mark.parametrize("wrong_id", ["nobodys-id", "S020"])
def test_removal_reaches_a_misfiled_portrait_that_was_later_replaced(workspace, populated_cli, tmp_path, wrong_id):
    def enrol_row(subject_id):
        row = ("a.jpg", subject_id, "Ada Example")
        api.enrol(workspace, [write_csv_file(tmp_path / "people.csv", ("file", "subject", "Name"), row)])

    copy_photo(tmp_path / "a.jpg", LIVE_DIRECTORY / "S043.jpg")
    enrol_row(wrong_id)
    assert api.examine(workspace, SAMPLE_DIRECTORY / "flagged" / "photo-10.jpg").candidates[0].subject == wrong_id
    enrol_row("right-id")
    with (tmp_path / "a.jpg").open("ab") as file:
        file.write(b"another version")
    enrol_row("right-id")
    with workspace.read_transaction() as connection:
        face = connection.scalar(select(history.c.face).where(history.c.subject == wrong_id))

    stderr = populated_cli("gallery", "remove", "right-id").stderr
    assert find_files_containing(workspace.home, b"Ada Example", b"nobodys-id", face[5000:5064]) == []
    assert ("which stay: S020" in stderr) == (wrong_id == "S020")
    assert "S020" in [portrait.subject for portrait in api.list_portraits(workspace)]
    assert list(api.Verification(workspace).faults()) == []


@pytest.mark.parametrize("template_state", ["of another matcher", "missing"])
def test_removal_finds_a_face_in_a_case_without_a_current_template(workspace, populated_cli, tmp_path, template_state):
    live_capture = LIVE_DIRECTORY / "S043.jpg"
    case_id = api.examine(workspace, copy_photo(tmp_path / "a.jpg"), reference=live_capture).case_id
    api.enrol(workspace, [copy_photo(tmp_path / "enrolled-later.jpg", live_capture)])
    with workspace.write_transaction() as connection:
        (row,) = read_verified_rows(connection, templates, templates.c.id == case_id)
        if template_state == "missing":
            delete_rows(workspace, connection, "purged", templates, templates.c.id == case_id)
        else:
            upsert_rows(workspace, connection, "embedded", templates, [row | {"describer": "another"}])
    assert case_id in populated_cli("gallery", "remove", "enrolled-later").stderr
    assert find_files_containing(workspace.home, row["live"][:64]) == []


def test_restore_repeats_later_erasures(workspace, populated_cli, tmp_path):
    cli = populated_cli
    photo = copy_photo(tmp_path / "a.jpg")
    submit_and_decide(workspace, tmp_path / "night.csv", (photo, "S010-mistyped", "", "K1", "Ada Example"))
    api.back_up(workspace, tmp_path / "backup")
    submit_and_decide(workspace, tmp_path / "night.csv", (photo, APPLICANT_ID, "", "K1", "Ada Example"))
    later_directory = copy_photo(tmp_path / "later" / "b.jpg").parent
    api.submit(workspace, [later_directory])
    purged_id = next(api.read_verdicts(workspace, api.Selection("sample"))).case_id
    api.purge(workspace, api.Selection(cases=[purged_id]))
    api.purge(workspace, api.Selection("later"))
    api.remove_subjects(workspace, [APPLICANT_ID])
    workspace.close()
    shutil.rmtree(cli.home)
    shutil.copytree(tmp_path / "backup", cli.home)

    assert "Repeating 3 erasures" in cli("results").stderr
    erased_fragments = (f'"{APPLICANT_ID}"'.encode(), b"Ada Example", b"S010-mistyped", b"photo-01.jpg")
    assert find_files_containing(cli.home, *erased_fragments) == []
    assert find_files_containing(tmp_path / "home.erasures", APPLICANT_ID.encode(), b"mistyped") == []
    stderr = cli("submit", later_directory).stderr
    assert "1 erased earlier" in stderr
    assert "Repeating" not in stderr
    cli("verify")


def test_erasure_proceeds_with_a_warning_if_its_order_cannot_be_written(populated_cli, tmp_path):
    (tmp_path / "home.erasures").touch()
    stderr = populated_cli("gallery", "remove", HIDDEN_ID).stderr
    assert "Erased 1 portrait" in stderr
    assert "restoring a backup would undo this erasure" in stderr


def test_removal_lists_the_exports_that_may_name_the_subject(workspace, populated_cli, tmp_path):
    unrelated = api.examine(workspace, copy_photo(tmp_path / "a.jpg", SAMPLE_DIRECTORY / "truth.csv"), batch="other")
    case_id = populated_cli.read_verdicts()[f"flagged/{MORPH_PATH.name}"]["case_id"]
    api.read_stats(workspace)
    api.read_verdicts(workspace, api.Selection("other"))
    api.back_up(workspace, tmp_path / "backup")
    populated_cli("bundle", case_id, "--output", tmp_path / "case.zip")
    output = populated_cli("gallery", "remove", HIDDEN_ID).stdout
    assert [line.split()[-1] for line in output.splitlines()[-3:]] == [
        "json:all",
        "backup:all",
        f"bundle:case:{case_id}",
    ]
    assert unrelated.case_id not in output
