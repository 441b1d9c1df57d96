"""A spreadsheet's changes to a manifest never make the applicant a lead in their own photo unnoticed."""

import shutil

import openpyxl

from tests.conftest import SAMPLE_DIRECTORY
from tests.inputs.container_encoders import build_zip
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH, parse_csv_rows, write_csv_file


def test_applicant_that_a_spreadsheet_has_converted_is_rejected(populated_cli, tmp_path):
    portraits = sorted((SAMPLE_DIRECTORY / "live").iterdir())
    rows = zip(portraits, ["00010", "3-12"], strict=False)
    populated_cli("gallery", "add", write_csv_file(tmp_path / "people.csv", ("file", "subject"), *rows))
    for applicant_id, enrolled_id in [("10", "00010"), ("12-Mar", "3-12")]:
        manifest = write_csv_file(tmp_path / "night.csv", ("file", "applicant"), (MORPH_PATH, applicant_id))
        error = populated_cli("submit", "--manifest", manifest, code=2).stderr
        assert f"'{applicant_id}' is not enrolled, but '{enrolled_id}' is" in error


def test_merged_applicant_is_kept_and_an_empty_one_is_reported(populated_cli, tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("file", "applicant"), ("a.jpg", APPLICANT_ID), ("b.jpg",), ("c.jpg",)]:
        workbook.active.append(row)
        shutil.copy(MORPH_PATH, tmp_path / row[0])
    workbook.active.merge_cells("B2:B3")
    workbook.save(tmp_path / "night.xlsx")
    warning = populated_cli("submit", "--manifest", tmp_path / "night.xlsx").stderr
    assert warning.count("row 4: the applicant is empty") == 1
    populated_cli("worker", "--drain", "--jobs", 1)
    rows = parse_csv_rows(populated_cli("results", "--batch", "night", "--format", "csv").stdout)
    assert [(row["lead_1"], row["lead_2"]) for row in rows if row["file"] == "b.jpg"] == [(HIDDEN_ID, "")]


def test_encoding_setting_applies_to_tables_and_archive_names(populated_cli, tmp_path):
    raw_name = "Жуков.jpg".encode("cp866")
    placeholder = "x" * len(raw_name)
    archive = build_zip({placeholder: b"a", "b.jpg": b"b"})
    (tmp_path / "in.zip").write_bytes(archive.replace(placeholder.encode(), raw_name))
    (tmp_path / "night.csv").write_text("file,applicant\nin.zip,Жуков\n", "cp1251")
    (tmp_path / "people.csv").write_text(f"file,subject\n{SAMPLE_DIRECTORY / 'live/S010.jpg'},Жуков\n", "cp1251")
    submit_arguments = ("submit", "--manifest", tmp_path / "night.csv")

    assert "DEMORPHCTL_ENCODING" in populated_cli(*submit_arguments, code=2).stderr
    assert "encoding is invalid" in populated_cli.with_env(DEMORPHCTL_ENCODING="x")(*submit_arguments, code=2).stderr
    cli = populated_cli.with_env(DEMORPHCTL_ENCODING="cp1251")
    cli(*submit_arguments)
    cli("worker", "--drain", "--jobs", 1)
    assert cli.read_verdicts("--batch", "night")["in.zip/Жуков.jpg"]["applicant"] == "Жуков"
    cli("gallery", "add", tmp_path / "people.csv")
    assert "Жуков" in cli("gallery", "list").stdout
