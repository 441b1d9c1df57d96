"""Parsing of a day, month or year in common date formats."""

import calendar
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime

from demorphctl.errors import InputError

# The formats apply after every run of separators has been replaced by one space.
_MONTH_FORMATS = ("%Y %m", "%m %Y", "%b %Y", "%B %Y")
_DAY_FORMATS = ("%Y %m %d", "%d %m %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_MONTH_FIRST_DAY_FORMAT = "%m %d %Y"
_COMPACT_DAY_FORMAT = "%Y%m%d"


def parse_date_range(text: str) -> tuple[date, date]:
    """Return the first and last day of the day, month or year in `text`.

    A date with dots is read day first. Raise `InputError` if `text` is invalid or ambiguous, as 01/02/2027 is.
    """
    normalized = re.sub(r"[\s,./-]+", " ", text).strip()
    if re.fullmatch(r"[12]\d{3}", normalized):
        year = int(normalized)
        return date(year, 1, 1), date(year, 12, 31)

    months = _parse_dates(normalized, _MONTH_FORMATS)
    if months:
        first_day = months[0]
        _, day_count = calendar.monthrange(first_day.year, first_day.month)
        return first_day, first_day.replace(day=day_count)

    day_formats = list(_DAY_FORMATS)
    if "." not in text:
        day_formats.append(_MONTH_FIRST_DAY_FORMAT)
    if len(normalized) == len("YYYYMMDD"):
        day_formats.append(_COMPACT_DAY_FORMAT)
    days = _parse_dates(normalized, day_formats)
    if len(days) != 1:
        problem = f"could be {' or '.join(map(str, days))}" if days else "is not a date"
        raise InputError(f"'{text}' {problem}: write it as 2027-01-31, or a month as 2027-01.")
    return days[0], days[0]


def _parse_dates(text: str, date_formats: Sequence[str]) -> list[date]:
    """Return the distinct dates that `text` denotes in any of `date_formats`, in ascending order."""
    dates = set()
    for date_format in date_formats:
        with suppress(ValueError):
            dates.add(datetime.strptime(text, date_format).date())  # noqa: DTZ007 - only the date is used
    return sorted(dates)
