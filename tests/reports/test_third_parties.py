"""A bundle names only the people involved, and a disclosure only its subject."""

import json
import re

from demorphctl import api
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH, copy_photo, write_csv_file
from tests.records import LIVE_DIRECTORY, enrol_sample_names, read_archive, submit_and_decide


def find_subject_ids(members):
    """Return the sample's ids in the names and text of `members`, ignoring embedded images."""
    texts = [content.decode() for name, content in members.items() if name.endswith((".json", ".html"))]
    return set(re.findall(r"S0\d\d", re.sub(r"base64,[^\"]*", "", " ".join([*members, *texts]))))


def test_bundle_withholds_a_corrected_row_of_someone_else(workspace, populated_cli, tmp_path):
    photo = copy_photo(tmp_path / "a.jpg")
    own_capture = LIVE_DIRECTORY / f"{APPLICANT_ID}.jpg"
    rows = [
        (photo, "S001", LIVE_DIRECTORY / "S001.jpg", "K1", "Wrong Person"),
        (copy_photo(tmp_path / "earlier.jpg"), APPLICANT_ID, own_capture, "K1", "Wrong Name"),
    ]
    submit_and_decide(workspace, tmp_path / "night.csv", rows[0])
    submit_and_decide(workspace, tmp_path / "night.csv", (photo, APPLICANT_ID, own_capture, "K1", "Wrong Name"))
    submit_and_decide(workspace, tmp_path / "night.csv", rows[1])
    submit_and_decide(workspace, tmp_path / "night.csv", (*rows[1][:-1], "Ada Example"))

    populated_cli("bundle", "K1", "--output", tmp_path / "case.zip")
    members = read_archive(tmp_path / "case.zip")
    assert find_subject_ids(members) == {APPLICANT_ID, HIDDEN_ID}
    assert (LIVE_DIRECTORY / "S001.jpg").read_bytes() not in members.values()
    assert b"Wrong" not in b"".join(members.values())
    assert json.loads(members["case.json"])["office_data"] == {"Name": "Ada Example"}
    replaced = [json.loads(content) for name, content in members.items() if re.match(r"replaced/.*/case.json", name)]
    assert ["withheld" in version for version in replaced] == [True, False]
    assert photo.read_bytes() in members.values()


def test_bundle_does_not_name_the_nearest_candidate(workspace, populated_cli, tmp_path):
    result = next(result for result in api.read_verdicts(workspace) if result.candidates[-1].role == "nearest")
    populated_cli("bundle", result.case_id, "--output", tmp_path / "case.zip")
    assert find_subject_ids(read_archive(tmp_path / "case.zip")) == result.involved_subject_ids


def test_results_for_a_subject_include_rankings_and_nobody_elses_data(workspace, populated_cli, tmp_path):
    enrol_sample_names(workspace, tmp_path)
    submit_and_decide(
        workspace, tmp_path / "night.csv", (copy_photo(tmp_path / "a.jpg"), APPLICANT_ID, "", "K1", "Ada")
    )
    expected_ids = {
        result.case_id
        for result in api.read_verdicts(workspace)
        if HIDDEN_ID in [entry.subject for ranking in result.probes.values() for entry in ranking]
    }
    assert len(expected_ids) > len(api.cases_with_lead(workspace, HIDDEN_ID))
    for output_format in ("json", "csv"):
        output = populated_cli("results", "--subject", HIDDEN_ID, "--format", output_format).stdout
        assert {case_id for case_id in expected_ids if case_id in output} == expected_ids
        assert set(re.findall(r"Name of \w+|Ada", output)) == {f"Name of {HIDDEN_ID}"}


def test_disclosure_holds_the_subjects_data_and_nobody_elses(workspace, populated_cli, tmp_path):
    enrol_sample_names(workspace, tmp_path)
    table_path = write_csv_file(tmp_path / "more.csv", ("file", "subject"), ("second.jpg", APPLICANT_ID))
    own_capture = LIVE_DIRECTORY / f"{APPLICANT_ID}.jpg"
    submit_and_decide(
        workspace, tmp_path / "1.csv", (copy_photo(tmp_path / "a.jpg"), APPLICANT_ID, own_capture, "K1", "Ada")
    )
    submit_and_decide(
        workspace, tmp_path / "2.csv", (copy_photo(tmp_path / "b.jpg"), HIDDEN_ID, "", "Other case", "Bob")
    )
    api.review(workspace, "K1", "confirmed", "Made with Bob.")
    for source in (SAMPLE_DIRECTORY / "gallery" / "S020.jpg", own_capture):  # A stranger's portrait is corrected.
        copy_photo(tmp_path / "second.jpg", source)
        api.enrol(workspace, [table_path])

    assert "no subject" in populated_cli("disclose", "S999", "--output", tmp_path / "none.zip", code=2).stderr
    populated_cli("disclose", APPLICANT_ID, "--output", tmp_path / "subject.zip")
    members = read_archive(tmp_path / "subject.zip")
    assert find_subject_ids(members) == {APPLICANT_ID}
    assert not re.search(rb"Bob|Other case", members["cases.json"])
    subject = json.loads(members["subject.json"])
    assert {"Name": f"Name of {APPLICANT_ID}"} in [portrait.get("office_data") for portrait in subject["portraits"]]
    assert len(subject["portraits"]) == 3
    assert len([name for name in members if name.startswith("portraits/")]) == 2
    assert own_capture.read_bytes() in members.values()
    assert not any(MORPH_PATH.read_bytes() in content for content in members.values())

    cases = json.loads(members["cases.json"])
    (own_case,) = (case for case in cases if case.get("case") == "K1")
    assert own_case["office_data"] == {"Name": "Ada"}
    assert own_case["findings"][0]["finding"] == "confirmed"
    assert {tuple(case["verdicts"][0]["roles"]) for case in cases} >= {(), ("applicant",), ("lead",)}
    assert "disclosure:case:" in populated_cli("log").stdout
