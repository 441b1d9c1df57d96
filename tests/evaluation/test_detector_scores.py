import pytest

from demorphctl.errors import InputError
from demorphctl.evaluation.attack.detector_scores import read_morph_scores


@pytest.mark.parametrize(("suffix", "footer"), [(".jpg", "Average:,3"), (".jpg", "```"), ("", "Total,3"), ("", "```")])
def test_footer_is_refused_and_not_counted_as_a_sample(tmp_path, suffix, footer):
    path = tmp_path / "scores.csv"
    table = f"file,morph_score\na{suffix},1\nb{suffix},2\n"
    path.write_text(table)
    assert read_morph_scores(path) == {f"a{suffix}": 1, f"b{suffix}": 2}
    path.write_text(f"{table}{footer}\n")
    with pytest.raises(InputError, match="looks like a footer"):
        read_morph_scores(path)
