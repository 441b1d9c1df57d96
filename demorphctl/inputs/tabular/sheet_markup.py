"""What calamine does not report about a sheet: merged cells, formulas without a result, errors and id formats."""

import re
import zipfile
from dataclasses import dataclass, field
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

type CellPosition = tuple[int, int]  # The row number from 1, and the column index from 0.

_ERROR_PROBLEM = "holds an error such as #N/A: correct or clear it"
_FORMULA_PROBLEM = "holds a formula with no stored result: recalculate and save it in a spreadsheet, or enter the value"

_CELL_REFERENCE = re.compile(r"\$?([A-Z]{1,3})\$?(\d+)")
_ID_MASK = re.compile(r'(?:"[^"0]*"|\\[^0]|[-/0])+')  # A number format such as "S"000 or 00\-000.
_ID_LITERAL = re.compile(r"[^\W\d_]|\d[-/]\d")
_MAX_REPEATED_IDS = 10_000

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_CALC_VALUE_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"


@dataclass
class SheetMarkup:
    """The corrections to the cell values of one sheet."""

    merged_row_counts: dict[CellPosition, int] = field(default_factory=dict)
    """The number of rows that each merged range spans, by its first cell."""
    displayed_ids: dict[CellPosition, str] = field(default_factory=dict)
    """The text of each integer whose format adds letters or separators, such as S010 for 10."""
    problem: str | None = None
    """A clause that names the first cell whose value is unknown. calamine returns such a cell as empty."""

    def add_problem(self, position: CellPosition, problem: str) -> None:
        """Record the clause `problem` about the cell at `position`, unless an earlier cell has one."""
        row_number, column_index = position
        letters = ""
        while column_index >= 0:
            letters = chr(ord("A") + column_index % 26) + letters
            column_index = column_index // 26 - 1
        self.problem = self.problem or f"the cell {letters}{row_number} {problem}"


def read_sheet_markup(archive: zipfile.ZipFile) -> dict[str, SheetMarkup]:
    """Return the markup of each sheet of the .xlsx or .ods workbook `archive`, by sheet name."""
    return _scan_ods(archive) if "content.xml" in archive.namelist() else _scan_xlsx(archive)


def _scan_xlsx(archive: zipfile.ZipFile) -> dict[str, SheetMarkup]:
    def parse_member(name: str) -> Element:
        return ElementTree.fromstring(archive.read(name))

    workbook = parse_member("xl/workbook.xml")
    targets = {link.get("Id"): link.attrib["Target"] for link in parse_member("xl/_rels/workbook.xml.rels")}
    masks = _read_id_masks(parse_member("xl/styles.xml")) if "xl/styles.xml" in archive.namelist() else {}
    # XlsxWriter stores 0 as the result of every formula, and asks the spreadsheet to recalculate.
    is_stale = any(element.get("fullCalcOnLoad") in ("1", "true") for element in workbook)
    markups = {}
    for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
        if sheet.get("state", "visible") != "visible":
            continue
        target = next(targets[value] for name, value in sheet.items() if name.endswith("}id"))
        member_name = "xl/" + target.removeprefix("/").removeprefix("xl/")
        markups[sheet.attrib["name"]] = _scan_xlsx_sheet(archive, member_name, masks, is_stale)
    return markups


def _read_id_masks(styles: Element) -> dict[str, str]:
    """Return the number formats that make an id of an integer, by style index and with each digit as 0."""
    codes = {element.get("numFmtId"): element.get("formatCode", "") for element in styles.iterfind("{*}numFmts/*")}
    masks = {}
    for index, style in enumerate(styles.iterfind("{*}cellXfs/*")):
        code = codes.get(style.get("numFmtId"), "")
        if _ID_MASK.fullmatch(code) and "0" in code:
            masks[str(index)] = re.sub(r'["\\]', "", code)
    return masks


def _scan_xlsx_sheet(archive: zipfile.ZipFile, member_name: str, masks: dict[str, str], is_stale: bool) -> SheetMarkup:
    markup = SheetMarkup()
    row_number = 0
    for _, element in ElementTree.iterparse(archive.open(member_name)):
        namespace, _, tag = element.tag.rpartition("}")
        if tag == "mergeCell":
            positions = [_parse_reference(reference) for reference in element.attrib["ref"].split(":")]
            markup.merged_row_counts[positions[0]] = positions[-1][0] - positions[0][0] + 1
        elif tag == "row":
            row_number = int(element.get("r", row_number + 1))
            position = (row_number, -1)
            for cell in element:
                position = _parse_reference(cell.attrib["r"]) if cell.get("r") else (row_number, position[1] + 1)
                value = cell.findtext(namespace + "}v")
                cell_type = cell.get("t", "n")
                is_missing = value is None or (not value and cell_type != "str") or (is_stale and value in ("", "0"))
                if cell_type == "e":
                    markup.add_problem(position, _ERROR_PROBLEM)
                elif is_missing and cell.find(namespace + "}f") is not None:
                    markup.add_problem(position, _FORMULA_PROBLEM)
                elif cell_type == "n" and value and (mask := masks.get(cell.get("s", "0"))):
                    _add_displayed_id(markup, position, value, _apply_id_mask(mask, value))
            element.clear()
    return markup


def _parse_reference(reference: str) -> CellPosition:
    match = _CELL_REFERENCE.fullmatch(reference.upper())
    if match is None:
        raise ValueError(f"{reference!r} is not a cell reference")
    column_number = 0
    for letter in match[1]:
        column_number = 26 * column_number + ord(letter) - ord("A") + 1
    return int(match[2]), column_number - 1


def _apply_id_mask(mask: str, digits: str) -> str:
    """Replace each 0 of `mask` with one of `digits`, from the right. The first takes all remaining digits."""
    placeholder_count = mask.count("0")
    digits = digits.zfill(placeholder_count)
    first_group_size = len(digits) - placeholder_count + 1
    groups = iter([digits[:first_group_size], *digits[first_group_size:]])
    return re.sub("0", lambda _: next(groups), mask)


def _add_displayed_id(markup: SheetMarkup, position: CellPosition, value: str, text: str) -> None:
    has_same_digits = re.sub(r"\D", "", text).lstrip("0") == value
    if has_same_digits and _ID_LITERAL.search(text):
        markup.displayed_ids[position] = text


def _scan_ods(archive: zipfile.ZipFile) -> dict[str, SheetMarkup]:
    markups = {}
    markup = SheetMarkup()
    row_number = 1
    for _, element in ElementTree.iterparse(archive.open("content.xml")):
        if element.tag == _TABLE + "table-row":
            column_index = 0
            row_count = int(element.get(_TABLE + "number-rows-repeated", 1))
            for cell in element:
                column_count = int(cell.get(_TABLE + "number-columns-repeated", 1))
                _scan_ods_cell(markup, (row_number, column_index), cell)
                # Equal adjacent cells are stored once.
                if text := markup.displayed_ids.get((row_number, column_index)):
                    for index in range(min(row_count * column_count, _MAX_REPEATED_IDS)):
                        row_offset, column_offset = divmod(index, column_count)
                        markup.displayed_ids[row_number + row_offset, column_index + column_offset] = text
                column_index += column_count
            row_number += row_count
            element.clear()
        elif element.tag == _TABLE + "table":
            markups[element.get(_TABLE + "name", "")] = markup
            markup = SheetMarkup()
            row_number = 1
    return markups


def _scan_ods_cell(markup: SheetMarkup, position: CellPosition, cell: Element) -> None:
    value_type = cell.get(_OFFICE + "value-type")
    paragraph = cell.find("{urn:oasis:names:tc:opendocument:xmlns:text:1.0}p")
    has_value = any(name.startswith(_OFFICE) and name.endswith("value") for name in cell.attrib)
    if row_count := cell.get(_TABLE + "number-rows-spanned"):
        markup.merged_row_counts[position] = int(row_count)
    if "error" in (value_type, cell.get(_CALC_VALUE_TYPE)):
        markup.add_problem(position, _ERROR_PROBLEM)
    elif cell.get(_TABLE + "formula") and not has_value and paragraph is None:
        markup.add_problem(position, _FORMULA_PROBLEM)
    elif value_type == "float" and paragraph is not None:
        _add_displayed_id(markup, position, cell.get(_OFFICE + "value", ""), "".join(paragraph.itertext()))
