"""Whether a submitted file is a new case, a duplicate or a correction."""

import json
import os
import zipfile

import pytest

from demorphctl import api
from demorphctl.inputs.limits import MAX_FILE_BYTES
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH, copy_photo, parse_csv_rows, write_csv_file

HEADERS = ("file", "applicant", "case", "Detector score")


def submit_rows(workspace, directory, *rows, headers=HEADERS, revert=False):
    return api.submit(workspace, manifest=write_csv_file(directory / "night.csv", headers, *rows), revert=revert)


def count_waiting(workspace):
    return api.read_status(workspace).waiting


def test_metadata_is_exported_as_escaped_text(workspace, populated_cli, tmp_path):
    portrait_row = (SAMPLE_DIRECTORY / "gallery" / f"{HIDDEN_ID}.jpg", HIDDEN_ID, "Müller <b>", "=1+1")
    api.enrol(
        workspace, [write_csv_file(tmp_path / "people.csv", ("file", "subject", "Name", "Passport"), portrait_row)]
    )
    submit_rows(workspace, tmp_path, (copy_photo(tmp_path / "a.jpg").name, APPLICANT_ID, "C-1", "0.90"))
    api.work(workspace)
    csv_text = populated_cli("results", "--case", "C-1", "--format", "csv").stdout
    (row,) = parse_csv_rows(csv_text)
    assert csv_text.startswith("\ufeff")  # Without the byte order mark, Excel shows MÃ¼ller.
    assert (row["case:Detector score"], row["lead_1:Name"], row["lead_1:Passport"]) == ("0.90", "Müller <b>", "'=1+1")
    office_data = populated_cli.read_verdicts("--case", "C-1")["a.jpg"]["office_data"]
    assert office_data["subjects"][HIDDEN_ID]["Passport"] == "=1+1"
    assert "Passport: =1+1" in populated_cli("results", "--case", "C-1").stdout
    assert "Müller &lt;b&gt;" in populated_cli("report", "--case", "C-1", "--output", "-").stdout


def test_corrected_row_replaces_the_earlier_case_reversibly(workspace, populated_cli, tmp_path):
    copy_photo(tmp_path / "a.jpg")

    def submit_and_decide(applicant, score="1", revert=False):
        submission = submit_rows(workspace, tmp_path, ("a.jpg", applicant, "C-1", score), revert=revert)
        api.work(workspace)
        (result,) = api.read_verdicts(workspace, api.Selection(cases=["C-1"]))
        return submission.corrected, result.applicant, result.office_data.case["Detector score"]

    assert submit_and_decide("S001") == (0, "S001", "1")
    assert submit_and_decide(APPLICANT_ID) == (1, APPLICANT_ID, "1")
    assert submit_rows(workspace, tmp_path, ("a.jpg", APPLICANT_ID, "C-1", "2")).files == {"known": 1}
    history = json.loads(populated_cli("results", "--case", "C-1", "--history", "--format", "json").stdout)
    versions = {
        (result["applicant"], bool(result["replaced_by"]), *result["office_data"]["case"].values())
        for result in history
    }
    assert versions == {("S001", True, "1"), (APPLICANT_ID, False, "2")}
    assert submit_and_decide("S001", revert=True) == (1, "S001", "1")
    assert list(api.Verification(workspace).faults()) == []


def test_same_label_alone_is_not_a_correction(workspace, tmp_path):
    first, second, third = (copy_photo(tmp_path / f"{name}.jpg").name for name in "abc")
    assert submit_rows(workspace, tmp_path, (first, "S001", "1", ""), (second, "S001", "1", "")).corrected == 0
    assert submit_rows(workspace, tmp_path, (third, "S002", "1", "")).corrected == 0
    assert count_waiting(workspace) == 3


def test_purged_photo_is_accepted_only_in_a_new_application(workspace, populated_cli, tmp_path):
    photo = copy_photo(tmp_path / "in" / "a.jpg")
    api.submit(workspace, [photo.parent])
    api.purge(workspace, api.Selection("in"))
    assert api.submit(workspace, [photo.parent]).files == {"erased": 1}
    assert api.submit(workspace, [tmp_path / "in" / ".." / "in" / "a.jpg"]).files == {"erased": 1}
    manifest = write_csv_file(tmp_path / "night.csv", ("file", "applicant"), ("in/a.jpg", "S001"))
    assert "with the photo of a purged case" in populated_cli("submit", "-q", "--manifest", manifest).stderr
    assert count_waiting(workspace) == 1
    assert populated_cli("submit", "-q", "--manifest", manifest).stderr == ""


@pytest.mark.parametrize("size", [0, MAX_FILE_BYTES + 1, None], ids=["empty", "oversized", "unreadable"])
def test_files_without_content_are_identified_by_path(workspace, tmp_path, size):
    directories = [tmp_path / day / "flagged" for day in ("mon", "tue")]
    for directory in directories:
        directory.mkdir(parents=True)
        if size is None:
            (directory / "a.jpg").symlink_to("nowhere")
        else:
            os.truncate(copy_photo(directory / "a.jpg"), size)
            os.utime(directory / "a.jpg", (1e9, 1e9))
    for expected in ("new", "known"):
        submissions = [api.submit(workspace, [directory]) for directory in directories]
        assert [submission.batch for submission in submissions] == ["flagged", "tue/flagged"]
        assert [submission.files for submission in submissions] == [{expected: 1}, {expected: 1}]


def test_each_zip_member_is_a_case(workspace, tmp_path):
    with zipfile.ZipFile(tmp_path / "inner.zip", "w") as inner:
        inner.write(SAMPLE_DIRECTORY / "flagged" / "photo-01.jpg", "c.jpg")
        inner.writestr("d.jpg", b"")
    with zipfile.ZipFile(tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED) as export:
        export.writestr("../../a.jpg", MORPH_PATH.read_bytes())
        export.writestr("__MACOSX/._a.jpg", b"metadata")
        export.write(tmp_path / "inner.zip", "more/inner.zip")
    assert api.submit(workspace, [tmp_path / "export.zip"], batch="zip").files == {"new": 3}
    assert api.submit(workspace, [tmp_path / "export.zip"], batch="zip").files == {"known": 3}
    api.work(workspace)
    verdicts = api.read_verdicts(workspace, api.Selection("zip"))
    assert {verdict.file: verdict.reason or verdict.outcome for verdict in verdicts} == {
        "export.zip/../../a.jpg": "two_leads",
        "export.zip/more/inner.zip/c.jpg": "no_lead",
        "export.zip/more/inner.zip/d.jpg": "empty_file",
    }


@pytest.mark.parametrize(("header", "cell"), [("Livebild", "live.jpg"), ("Antragsteller", APPLICANT_ID)])
def test_unknown_column_of_photos_or_subject_ids_is_rejected(workspace, tmp_path, header, cell):
    copy_photo(tmp_path / "a.jpg")
    copy_photo(tmp_path / "live.jpg")
    with pytest.raises(api.DemorphError, match=f"column '{header}': it names"):
        submit_rows(workspace, tmp_path, ("a.jpg", cell), headers=("file", header))
    submission = submit_rows(workspace, tmp_path, ("a.jpg", cell), headers=("file", header, "applicant", "reference"))
    assert submission.files == {"new": 1}
