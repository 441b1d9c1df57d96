import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demorphctl.inputs.identifiers import find_confusable_ids


@pytest.mark.parametrize(
    ("typed_id", "converted_id"),
    [
        ("s 010", "S010"),
        ("00010", "10"),
        ("00010", "10.0"),
        ("00010", "'00010"),
        ("12E3", "12000"),
        ("1E-5", "1.00E-05"),
        ("1.10", "1.1"),
        ("3-12", "12-Mar"),
        ("3-12", "2027-03-12"),
        ("3/12", "03.12.2027"),
        ("3.02", "03. Feb"),
        ("MAR1", "1-Mar"),
        ("SEPT2", "2027-09-02 00:00:00"),
        ("10-1985", "Okt 85"),
        ("2020-12", "Dec-20"),
        ("2020-12", "12/1/2020"),
        ("01-02-03", "2003-02-01"),
    ],
)
def test_id_is_confusable_with_its_spreadsheet_form_in_both_directions(typed_id, converted_id):
    assert find_confusable_ids([converted_id], ["other", typed_id]) == (converted_id, typed_id)
    assert find_confusable_ids([typed_id], ["other", converted_id]) == (typed_id, converted_id)


@pytest.mark.parametrize(
    ("first_id", "second_id"),
    [
        ("10", "100"),
        ("S010", "S10"),
        ("3-12", "12-3"),
        ("201-5", "191-5"),
        ("2020-11", "2020-12"),
        ("2026-0412", "2027-0412"),
        ("2026-03-12", "2027-03-12"),
        ("MAR1", "MAR001"),
        ("123456789012345678", "123456789012345679"),
    ],
)
def test_distinct_ids_are_not_confusable(first_id, second_id):
    assert find_confusable_ids([first_id], [second_id]) is None


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**20), st.integers(0, 10**20), st.integers(1, 25))
def test_padded_integers_are_confusable_only_if_equal(first, second, width):
    padded = str(first).zfill(width)
    assert find_confusable_ids([padded], [str(first)])
    assert bool(find_confusable_ids([padded], [str(second)])) == (first == second)
