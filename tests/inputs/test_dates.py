from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demorphctl.errors import InputError
from demorphctl.inputs.dates import parse_date_range

DETERMINISTIC = settings(derandomize=True, deadline=None, database=None, max_examples=150)
DAYS = st.dates(date(1990, 1, 1), date(2099, 1, 1))
DAY_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d %B %Y", "%b %d, %Y", "%d/%m/%Y", "%m/%d/%Y"]


@DETERMINISTIC
@given(DAYS, st.sampled_from(DAY_FORMATS))
def test_day_is_parsed_unless_it_is_ambiguous(day, date_format):
    is_ambiguous = date_format.endswith("/%Y") and day.day <= 12 and day.day != day.month
    if is_ambiguous:
        with pytest.raises(InputError, match="could be"):
            parse_date_range(day.strftime(date_format))
    else:
        assert parse_date_range(day.strftime(date_format)) == (day, day)


@DETERMINISTIC
@given(DAYS)
def test_month_spans_its_first_to_its_last_day(day):
    first_day, last_day = parse_date_range(f"{day:%Y-%m}")
    assert first_day == day.replace(day=1)
    assert last_day.replace(day=1) == first_day
    assert date.fromordinal(last_day.toordinal() + 1).day == 1
