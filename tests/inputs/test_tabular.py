import csv
import io
import os
import unicodedata
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demorphctl.errors import InputError
from demorphctl.inputs.limits import MAX_TABLE_BYTES
from demorphctl.inputs.tabular.photo_tables import BatchManifest, read_batch_manifest, read_gallery_table
from demorphctl.inputs.tabular.table_io import read_table, write_csv

DETERMINISTIC = settings(derandomize=True, deadline=None)
MANIFEST_TEXT = "file,applicant,reference\nin/a.jpg,007,live.jpg\nMüller.jpg,Müller,\n"
MANIFEST_VARIANTS = {
    "plain": MANIFEST_TEXT.encode(),
    "excel utf-8": MANIFEST_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel german": MANIFEST_TEXT.replace(",", ";").encode("utf-8-sig"),
    "excel unicode text": MANIFEST_TEXT.replace(",", "\t").encode("utf-16"),
    "old mac": MANIFEST_TEXT.replace("\n", "\r").encode(),
    "decomposed accents": MANIFEST_TEXT.replace("ü", "u\u0308").encode(),
    "windows paths": MANIFEST_TEXT.replace("in/", ".\\in\\").encode(),
    "sep line": ("sep=|\n" + MANIFEST_TEXT.replace(",", "|")).encode(),
    "title and blank rows": ("Flagged photos, week 3\n,,\n" + MANIFEST_TEXT.replace("\n", ",,\n\n")).encode(),
    "typed": 'File Name, Applicant ID, Reference, Notes\n in/a.jpg , "007", live.jpg, x\nMüller.jpg, Müller'.encode(),
    "zeros kept by formula": MANIFEST_TEXT.replace("007", '="007"').encode(),
    "two exports joined": MANIFEST_TEXT.encode("utf-8-sig") * 2,
}


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("batch")
    (directory / "in").mkdir()
    for name in ("in/a.jpg", "live.jpg", "Müller.jpg", "Doe, J.jpg"):
        (directory / name).touch()
    return directory / "table.csv"


@pytest.mark.parametrize("variant", MANIFEST_VARIANTS)
def test_every_manifest_variant_gives_the_same_entries(table_path, variant):
    table_path.write_bytes(MANIFEST_VARIANTS[variant])
    assert [
        (entry.path, entry.name, entry.applicant, entry.live_capture) for entry in read_batch_manifest(table_path)
    ] == [
        (table_path.parent / "in/a.jpg", "in/a.jpg", "007", table_path.parent / "live.jpg"),
        (table_path.parent / "Müller.jpg", "Müller.jpg", "Müller", None),
    ]


def test_same_file_may_appear_with_two_applicants(table_path):
    table_path.write_text("file,applicant,case\nlive.jpg,7,A\nlive.jpg,007,B\n")
    assert [(entry.applicant, entry.external_case_id) for entry in read_batch_manifest(table_path)] == [
        ("7", "A"),
        ("007", "B"),
    ]


def test_comma_is_not_a_delimiter_in_a_single_column_table(table_path):
    table_path.write_text("file\nDoe, J.jpg\n")
    assert read_batch_manifest(table_path)[0].name == "Doe, J.jpg"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is empty"),
        ("file,applicant\nlive.jpg,M\ufffdller\n", "row 2, column 'applicant': a letter of .* was lost"),
        ("live.jpg,007\n", "row 1, column 'file': there is no such column"),
        ("file,aplicant\nlive.jpg,1\n", "row 1, column 'aplicant': rename it to 'applicant'"),
        ("file,case,Case\nlive.jpg,1,2\n", "row 1, column 'case': there are two"),
        ("title\n\nfile,case\nlive.jpg,1\n,2\n", "row 5, column 'file': the cell is empty"),
        ("file\nlive.jpg\nmissing.jpg\n", "row 3, column 'file': there is no file 'missing.jpg'"),
        ("file\nin\n", "row 2, column 'file': 'in' is a directory"),
        ("file,reference\nlive.jpg,missing.jpg\n", "row 2, column 'reference': there is no file"),
        ("file,applicant\nlive.jpg,Doe, J\n", "row 2, column 'applicant': more cells follow"),
        ("file,applicant\nlive.jpg,1.23457E+11\n", "row 2, column 'applicant': a spreadsheet has rounded"),
        ("file,applicant\nlive.jpg,=TRIM($C$2)\n", "row 2, column 'applicant': the cell holds a formula"),
        ("file,applicant\nlive.jpg,#N/A\n", "row 2, column 'applicant': #N/A is a spreadsheet's error"),
        ("file,applicant\nlive.jpg,a\x1b[2Jb\n", "row 2, column 'applicant': .* control character"),
        ("file,applicant\nlive.jpg," + "9" * 256, "row 2, column 'applicant': an id has at most"),
        ('file,applicant\nlive.jpg,"7\nlive.jpg,8\n', "row 2: .*quotation marks"),
        ("PK\x03\x04", "damaged or protected workbook"),
    ],
    ids=lambda value: value[:40],
)
def test_manifest_error_names_the_row_and_column(table_path, text, expected_message):
    table_path.write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_batch_manifest(table_path)


def test_gallery_table_allows_several_portraits_per_subject(table_path):
    table_path.write_text("Subject ID;File\n007;live.jpg\n007;in/a.jpg\n007;live.jpg\n")
    assert [(entry.subject, entry.path.name) for entry in read_gallery_table(table_path)] == [
        ("007", "live.jpg"),
        ("007", "a.jpg"),
    ]


def test_gallery_table_rejects_two_subjects_for_one_portrait(table_path):
    table_path.write_text("subject,file\n007,live.jpg\n008,./live.jpg\n")
    with pytest.raises(InputError, match="row 3, column 'subject': row 2 gives the same file to '007'"):
        read_gallery_table(table_path)


@pytest.mark.parametrize(
    "error_value", ["#NV", "#SPILL!", "#ÜBERLAUF!", "#BEZUG!", "#N/D", "#¡REF!", "#CALC!", "#N/B", "Err:502"]
)
def test_localized_spreadsheet_error_is_rejected_as_an_id(table_path, error_value):
    table_path.write_text(f"file,applicant\nlive.jpg,{error_value}\n")
    with pytest.raises(InputError, match="spreadsheet's error"):
        read_batch_manifest(table_path)


def test_id_may_start_with_a_number_sign(table_path):
    table_path.write_text("file,case\nlive.jpg,#1042\n")
    assert read_batch_manifest(table_path)[0].external_case_id == "#1042"


def test_header_aliases_are_recognised(table_path):
    table_path.write_text("File;Subject ID;Live photo;Case no.\nlive.jpg;Müller;live.jpg;1\n")
    [entry] = read_batch_manifest(table_path)
    assert entry.applicant == "Müller"
    assert entry.live_capture == entry.path
    assert entry.external_case_id == "1"


@pytest.mark.parametrize(("applicant", "encoding"), [("Müller", "cp1252"), ("Dvořák", "cp1250"), ("Жуков", "cp1251")])
def test_code_page_is_read_only_with_its_encoding(table_path, applicant, encoding):
    text = f"file;applicant\r\nlive.jpg;{applicant}\r\n"
    table_path.write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=r"line 2: .* not in the encoding utf-8.*DEMORPHCTL_ENCODING"):
        BatchManifest(table_path, encoding="utf-8")
    for file_encoding in (encoding, "utf-8-sig", "utf-16"):  # A byte-order mark overrides the setting.
        table_path.write_bytes(text.encode(file_encoding))
        assert [entry.applicant for entry in BatchManifest(table_path, encoding=encoding)] == [applicant]


@pytest.mark.parametrize(
    ("applicants", "expected_rows"),
    [
        (["", "7", " "], ["2, 4"]),
        (["7", *[""] * 21], [f"{str(list(range(3, 23)))[1:-1]} and 1 more"]),
        (["", ""], []),
        (["7"], []),
    ],
)
def test_empty_applicant_is_logged_once_if_other_rows_have_one(table_path, caplog, applicants, expected_rows):
    table_path.write_text("file,applicant\n" + "".join(f"live.jpg,{applicant}\n" for applicant in applicants))
    manifest = BatchManifest(table_path)
    assert list(manifest) == list(manifest)
    assert [record.args[1] for record in caplog.records] == expected_rows


def test_decomposed_accents_are_composed_except_in_paths(table_path):
    table_path.write_text("file,method\ne\u0301.jpg,e\u0301\n")
    [row] = read_table(table_path, ["file", "method"])
    assert row.cells == {"file": "e\u0301.jpg", "method": "\xe9"}


def test_oversized_table_is_rejected(tmp_path):
    (tmp_path / "huge.csv").touch()
    os.truncate(tmp_path / "huge.csv", MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit"):
        read_batch_manifest(tmp_path / "huge.csv")


CHARACTERS = st.sampled_from(",;|\t\n\"'=+-@ 07") | st.characters(categories=["L", "N", "P", "S"])
CELLS = st.text(CHARACTERS, max_size=8).map(lambda text: unicodedata.normalize("NFC", text).strip()).filter(bool)
ROW_LISTS = st.lists(st.tuples(CELLS, CELLS), max_size=5)


@DETERMINISTIC
@given(ROW_LISTS, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from([0, 1]))
def test_cells_round_trip_in_every_csv_dialect(table_path, rows, delimiter, encoding, quoting):
    rows = [(f"a{file}", f"0{subject}") for file, subject in rows]
    with table_path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("file", "subject"), *rows])
    assert [(row["file"], row["subject"]) for row in read_table(table_path, ["file", "subject"])] == rows


@DETERMINISTIC
@given(ROW_LISTS)
def test_formula_escaping_round_trips(table_path, rows):
    with table_path.open("wb") as file:
        write_csv(file, ["file", "subject"], rows)
    with table_path.open(encoding="utf-8", newline="") as file:
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in csv.reader(file) for cell in row)
    assert [(row["file"], row["subject"]) for row in read_table(table_path, ["file", "subject"])] == rows


def test_numbers_are_not_escaped():
    file = io.BytesIO()
    write_csv(file, ["a", "b", "c"], [(-0.5, "-0.5", None), {"a": "007", "c": "x\r=1"}])
    assert file.getvalue() == b"a,b,c\n-0.5,'-0.5,\n007,,x\\x0d=1\n"


@DETERMINISTIC
@given(st.integers(0, len(MANIFEST_TEXT)), st.binary(max_size=12))
def test_corrupted_manifest_yields_only_existing_files(table_path, offset, noise):
    table_path.write_bytes(MANIFEST_VARIANTS["plain"][:offset] + noise + MANIFEST_VARIANTS["plain"][offset:])
    with suppress(InputError):
        assert all(entry.path.is_file() for entry in read_batch_manifest(table_path))
