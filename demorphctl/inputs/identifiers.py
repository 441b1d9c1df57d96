"""Validation, storage form and comparison form of subject ids and external case ids."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from itertools import permutations

from demorphctl.inputs.file_listing import escape_filename
from demorphctl.inputs.limits import MAX_ID_CHARACTERS

# Whitespace, and the fillers and variation selectors that are invisible although `str.isprintable` accepts them.
_INVISIBLE_CHARACTER = re.compile(
    "[\\s\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\U000e0100-\U000e01ef]"
)
_SCIENTIFIC_NOTATION = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)
# The error values of Excel and LibreOffice in European locales.
_SPREADSHEET_ERROR = re.compile(
    r"#[^\W\d][\w/. ]*[!?]|#[¡¿].+|#{3,}|(Err|Fehler):\d{3}"
    r"|#(N[/.]?[ADBV]\.?|\u041d/\u0414|YOK|SAKNAS|PUUTTUU|I/T|GETTING_DATA)"
)

# The following patterns apply to the result of `normalize_id`.
_FORMATTED_NUMBER = re.compile(r"\+?[0-9]+([.,][0-9]+)?(e[-+]?[0-9]{1,2})?")
# Month names in English, German, French, Spanish, Italian, Portuguese and Dutch, as spreadsheets abbreviate them.
_MONTH_PATTERNS = (
    "jan(?:uary|v)?|jän|ene|gen",
    "feb(?:ruary)?|f[eé]vr?",
    "mar(?:ch|s)?|mär|mr[zt]",
    "apr(?:il)?|a[vb]r",
    "ma[yig]|mei",
    "june?|juin|giu",
    "july?|juil|lug",
    "aug(?:ust)?|août|ago",
    "sep(?:t|tember)?|set",
    "oct(?:ober)?|o[ktu]t",
    "nov(?:ember)?",
    "dec(?:ember)?|déc|dez|dic",
)
_MONTH = re.compile("|".join(f"({pattern})" for pattern in _MONTH_PATTERNS))
_DATE_FIELD = rf"(?:(?:(?:19|20)[0-9]{{2}}|[0-9]{{1,2}})(?![0-9])|{'|'.join(_MONTH_PATTERNS)})"
_DATE = re.compile(rf"(?:{_DATE_FIELD}[-/.,]{{0,2}}){{2,3}}")
_DISPLAYED_DATE = re.compile(r".*[^\W\d][-/.]+[0-9]+|[0-9]+[-/.]+[^\W\d].*|(?=.*[0-9]{4})[0-9]+([-/.][0-9]+){2}\.?")


def sanitize_id(text: str) -> str:
    """Return the stored form of the id `text`: escaped, and in NFC, because macOS file names are in NFD."""
    return unicodedata.normalize("NFC", escape_filename(text))


def normalize_id(text: str) -> str:
    """Return a comparison key for the id `text` that ignores letter case, whitespace and invisible characters."""
    folded = _INVISIBLE_CHARACTER.sub("", unicodedata.normalize("NFKC", text).casefold())
    return folded if folded.isprintable() else "".join(filter(str.isprintable, folded))


def compute_id_key(text: str) -> str:
    """Return a comparison key that extends `normalize_id` to leading zeros and the notation of numbers and dates."""
    key = normalize_id(text).removeprefix("'").removesuffix("00:00:00")
    if not key.isdigit():
        if _FORMATTED_NUMBER.fullmatch(key):
            key = format(Decimal(key.replace(",", ".")).normalize(), "f")
        elif _DATE.fullmatch(key):
            key = "-".join(_split_date(key))
    return key.lstrip("0")


def find_confusable_ids(applicant_ids: Iterable[str], enrolled_ids: Iterable[str]) -> tuple[str, str] | None:
    """Return an applicant id and an enrolled id that have one key, or of which one is the other's date form."""
    applicant_by_key = {}
    applicant_by_source_key = {}
    for applicant_id in applicant_ids:
        applicant_by_key[compute_id_key(applicant_id)] = applicant_id
        applicant_by_source_key.update(dict.fromkeys(list_date_source_keys(applicant_id), applicant_id))
    for enrolled_id in enrolled_ids:
        key = compute_id_key(enrolled_id)
        if match := applicant_by_key.get(key) or applicant_by_source_key.get(key):
            return match, enrolled_id
        for source_key in list_date_source_keys(enrolled_id):
            if source_key in applicant_by_key:
                return applicant_by_key[source_key], enrolled_id
    return None


def list_date_source_keys(text: str) -> list[str]:
    """If `text` is a date as a spreadsheet writes one, return the keys of the ids that it may have been read from.

    A spreadsheet reads 3-12 or MAR12 as a date. It adds a year or a day, and orders the fields by its locale.
    """
    if text.isalnum():
        return []
    normalized = normalize_id(text).removesuffix("00:00:00")
    if not (_DATE.fullmatch(normalized) and _DISPLAYED_DATE.fullmatch(normalized)):
        return []
    fields = _split_date(normalized)
    sources = ["-".join(selection) for selection in permutations(fields, 3)]
    for first, second in permutations(fields, 2):
        # The forms with a dot are dates in some locales, but have the keys of numbers.
        sources += [f"{first}-{second}", f"{first}.{second}", f"{first}.{second:0>2}"]
    return [compute_id_key(source) for source in sources]


def _split_date(text: str) -> list[str]:
    """Return the fields of `text`, which matches `_DATE`, as numbers without leading zeros or a century."""
    numeric_text = re.sub(r"[^\W\d]+", _replace_month_name, text)
    return [str(int(field[-2:])) for field in re.findall("[0-9]+", numeric_text)]


def _replace_month_name(word: re.Match[str]) -> str:
    month = _MONTH.fullmatch(word[0])
    return f" {month.lastindex} " if month else " "


def quote_id(text: str) -> str:
    """Return `text` in quotes, with each invisible character other than a space written as its code point."""
    characters = (
        character if character == " " or normalize_id(character) else f"<U+{ord(character):04X}>" for character in text
    )
    return f"'{''.join(characters)}'"


def find_id_violation(text: str) -> str | None:
    """Return a clause that explains why `text` is not a valid id, or `None` if it is valid."""
    if len(text) > MAX_ID_CHARACTERS:
        return f"an id has at most {MAX_ID_CHARACTERS} characters, and this one has {len(text):,}"
    if not text.isprintable() and any(unicodedata.category(character) == "Cc" for character in text):
        return f"'{escape_filename(text)}' contains a line break or another control character"
    if "\N{REPLACEMENT CHARACTER}" in text:
        return f"a letter of '{escape_filename(text)}' was lost in encoding; save the table as CSV UTF-8"
    if _SCIENTIFIC_NOTATION.fullmatch(text):
        return f"a spreadsheet has rounded this id to {text}; format the column as text"
    if _SPREADSHEET_ERROR.fullmatch(text):
        return f"{text} is a spreadsheet's error value, not an id"
    return None
