import zipfile
from datetime import date

import openpyxl
import pytest
from odf import opendocument, table, text

from demorphctl.errors import InputError
from demorphctl.inputs.tabular.photo_tables import read_batch_manifest, read_gallery_table
from tests.inputs.container_encoders import build_zip
from tests.photos import write_csv_file


def write_workbook(path, *sheets):
    """Write `sheets`, each a list of rows, to `path` in the format of its suffix."""
    workbook = build_xlsx(sheets) if path.suffix == ".xlsx" else build_ods(sheets)
    workbook.save(str(path))
    return path


def build_xlsx(sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    return workbook


def build_ods(sheets):
    workbook = opendocument.OpenDocumentSpreadsheet()
    for index, rows in enumerate(sheets):
        sheet = table.Table(name=f"Sheet {index}")
        workbook.spreadsheet.addElement(sheet)
        for values in rows:
            row = table.TableRow()
            sheet.addElement(row)
            for value in values:
                row.addElement(build_ods_cell(value))
    return workbook


def build_ods_cell(value):
    if not isinstance(value, str | int | date):
        return value  # The test has built this cell.
    if isinstance(value, int):
        cell = table.TableCell(valuetype="float", value=value)
    elif isinstance(value, date):
        cell = table.TableCell(valuetype="date", datevalue=str(value))
    else:
        cell = table.TableCell(valuetype="string")
    cell.addElement(text.P(text=str(value)))
    return cell


@pytest.mark.parametrize("suffix", [".xlsx", ".ods"])
def test_workbook_gives_the_same_entries_as_csv(tmp_path, suffix):
    (tmp_path / "a.jpg").touch()
    rows = [
        ["Export of Monday"],
        ["Subject ID", "File name", "Born", "Name"],
        [123456789012, "a.jpg", date(1980, 2, 1), "Müller"],
    ]
    expected = read_gallery_table(write_csv_file(tmp_path / "people.csv", *rows))
    assert read_gallery_table(write_workbook(tmp_path / f"people{suffix}", [["Notes"]], rows)) == expected
    assert (expected[0].subject, expected[0].metadata) == ("123456789012", '{"Born": "1980-02-01", "Name": "Müller"}')
    with pytest.raises(InputError, match="Several sheets"):
        read_gallery_table(write_workbook(tmp_path / f"two{suffix}", rows, rows))
    with pytest.raises(InputError, match=r"row 2.*rounded"):
        read_gallery_table(
            write_workbook(tmp_path / f"long{suffix}", [["file", "subject"], ["a.jpg", 12345678901234567]])
        )


def test_error_cell_is_rejected_with_its_reference(tmp_path):
    with pytest.raises(InputError, match="B2"):
        read_batch_manifest(write_workbook(tmp_path / "night.xlsx", [["file", "applicant"], ["a.jpg", "#N/A"]]))


@pytest.fixture
def photo_directory(tmp_path):
    for name in ("a.jpg", "b.jpg", "c.jpg"):
        (tmp_path / name).touch()
    return tmp_path


def create_xlsx(*rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


def create_ods_cell(displayed_text, **attributes):
    cell = table.TableCell(**attributes)
    cell.addElement(text.P(text=displayed_text))
    return cell


def read_applicants(path):
    return [entry.applicant for entry in read_batch_manifest(path)]


def test_merged_xlsx_cell_applies_to_each_of_its_rows(photo_directory):
    workbook = create_xlsx(
        [], [None, "Title"], [None, "file", "applicant"], [], [None, "a.jpg", "S010"], [None, "b.jpg"], [None, "c.jpg"]
    )
    for cell_range in ("B2:C2", "B3:B4", "C3:C4", "C5:C6"):
        workbook.active.merge_cells(cell_range)
    workbook.save(photo_directory / "merged.xlsx")
    assert read_applicants(photo_directory / "merged.xlsx") == ["S010", "S010", None]


def test_merged_ods_cell_applies_to_each_of_its_rows(photo_directory):
    rows = [
        [table.TableCell(numbercolumnsrepeated=2)],
        [table.TableCell(numbercolumnsrepeated=2), "file", "applicant"],
        [
            table.TableCell(numbercolumnsrepeated=2),
            "a.jpg",
            create_ods_cell("S010", valuetype="string", numberrowsspanned=2),
        ],
        [table.TableCell(numbercolumnsrepeated=2), "b.jpg", table.CoveredTableCell()],
        [table.TableCell(numbercolumnsrepeated=2), "c.jpg"],
    ]
    workbook = build_ods([[["Notes"]], rows])
    workbook.getElementsByType(table.TableRow)[1].setAttribute("numberrowsrepeated", 3)
    workbook.save(str(photo_directory / "merged.ods"))
    assert read_applicants(photo_directory / "merged.ods") == ["S010", "S010", None]


def write_formula_xlsx(path, cell_xml):
    """Write a manifest whose applicant is the cell B2 with the attributes and children `cell_xml`."""
    create_xlsx(["file", "applicant"], ["a.jpg", 1]).save(path)
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    sheet_name = "xl/worksheets/sheet1.xml"
    assert b't="n"><v>1</v>' in files[sheet_name]
    files[sheet_name] = files[sheet_name].replace(b't="n"><v>1</v>', cell_xml.encode())
    path.write_bytes(build_zip(files))
    return path


@pytest.mark.parametrize(
    "cell_xml", ["><f>C2</f><v/>", 't="str"><f>C2</f>', '><f t="shared" si="0"/>', "><f>C2</f><v>0</v>"]
)
def test_xlsx_formula_without_a_result_is_rejected_with_its_reference(photo_directory, cell_xml):
    with pytest.raises(InputError, match="the cell B2 holds a formula with no stored result"):
        read_batch_manifest(write_formula_xlsx(photo_directory / "formula.xlsx", cell_xml))


def test_formula_with_a_result_is_read(photo_directory):
    xlsx_path = write_formula_xlsx(photo_directory / "formula.xlsx", 't="str"><f>C2</f><v>S010</v>')
    cell = create_ods_cell("S010", formula="of:=[.C2]", valuetype="string", stringvalue="S010")
    ods_path = write_workbook(photo_directory / "formula.ods", [["file", "applicant"], ["a.jpg", cell]])
    assert read_applicants(xlsx_path) == read_applicants(ods_path) == ["S010"]


def test_ods_formula_without_a_result_is_rejected_with_its_reference(photo_directory):
    rows = [["file", "applicant"], ["a.jpg", table.TableCell(formula="of:=[.C2]")]]
    with pytest.raises(InputError, match="the cell B2 holds a formula with no stored result"):
        read_batch_manifest(write_workbook(photo_directory / "formula.ods", rows))


def test_formula_in_another_sheet_is_ignored(photo_directory):
    path = write_workbook(photo_directory / "two.xlsx", [["=1+1"]], [["file", "applicant"], ["a.jpg", "S010"]])
    assert read_applicants(path) == ["S010"]


def test_number_format_that_adds_letters_or_separators_is_applied(photo_directory):
    workbook = create_xlsx(["file", "applicant"], ["a.jpg", 10], ["b.jpg", 123456], ["c.jpg", 10])
    for reference, number_format in {"B2": '"S"000', "B3": "00\\-000", "B4": "00000"}.items():
        workbook.active[reference].number_format = number_format
    workbook.save(photo_directory / "formats.xlsx")
    cells = [
        create_ods_cell(shown, valuetype="float", value=value)
        for shown, value in [("S010", 10), ("123-456", 123456), ("00010", 10)]
    ]
    rows = [["file", "applicant"], *zip(["a.jpg", "b.jpg", "c.jpg"], cells, strict=True)]
    ods_path = photo_directory / "formats.ods"
    ods_workbook = build_ods([rows])
    ods_workbook.getElementsByType(table.TableRow)[2].setAttribute("numberrowsrepeated", 2)
    ods_workbook.save(str(ods_path))
    assert read_applicants(photo_directory / "formats.xlsx") == read_applicants(ods_path) == ["S010", "123-456", "10"]
