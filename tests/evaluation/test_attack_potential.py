"""The `map` command, and its score files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demorphctl.errors import InputError
from demorphctl.evaluation.attack.score_files import read_score_file
from demorphctl.evaluation.attack.workflow import AttackPotentialOptions, run_attack_potential
from demorphctl.evaluation.results.document import EvaluationResults
from tests.conftest import SAMPLE_DIRECTORY
from tests.sample import GROUND_TRUTH

# m2 has three contributors. In m3 each system accepts only one of the two, and 0.5 ties with the threshold.
SIMILARITIES = "m1 a .9 .8\nm1 b .7 .6\nm2 a .9 .9\nm2 b .9 .9\nm2 c .9 nan\nm3 a .9 .9\nm3 b .5 .1\n"
DISTANCES = "m3 b .1 .1\nm3 a .9 .9\nm1 a .1 .9\nm1 b .1 .1\nm2 a .1 .1\nm2 b .1 .1\nm2 c .9 .9\n"


def get_table_values(results: EvaluationResults, table_name: str) -> list[list[float | None]]:
    return [[estimate.value for estimate in row.figures.values()] for row in results[table_name].rows]


def read_results(output_directory: Path) -> EvaluationResults:
    return EvaluationResults.model_validate_json((output_directory / "map.json").read_text())


def run_on_score_files(score_directory: Path, systems_filename: str = "systems.json", **options) -> EvaluationResults:
    options = AttackPotentialOptions(scores=score_directory, systems=score_directory / systems_filename, **options)
    return run_attack_potential(options, score_directory / "output")


@pytest.fixture
def score_directory(tmp_path: Path) -> Path:
    """Two systems. The first one's name needs escaping in CSV, in HTML and in a plot."""
    (tmp_path / "=one<b>$.txt").write_text(SIMILARITIES)
    (tmp_path / "two.txt").write_text(DISTANCES)
    (tmp_path / "systems.json").write_text('{"=one<b>$": [0.5, true], "two": [0.5, false]}')
    return tmp_path


def test_published_scores_give_the_published_matrices(cli, external_data_directory, tmp_path):
    data = external_data_directory / "data" / "map"
    arguments = ["map", "--scores", data / "scores", "--systems", data / "FRS_Info.json", "--output", tmp_path]
    cli(*arguments)
    for filename in ("MAP.txt", "MAPCount.txt"):
        assert (tmp_path / filename).read_bytes() == (data / "expected" / filename).read_bytes()
    cli(*arguments, "--reading", "separate")
    expected = json.loads((data / "expected" / "MAPCount_per_subject_reading.json").read_text())
    assert get_table_values(read_results(tmp_path), "counts") == expected["counts"]


def test_tables_with_a_detector_match_a_worked_example(cli, score_directory):
    morphs_path = score_directory / "morphs.csv"
    morphs_path.write_text("file,morph_score\nx/m1.jpg,0.9\nm2.png,0.2\nm3,\n")
    bona_fide_path = score_directory / "bona-fide.csv"
    bona_fide_path.write_text("file,morph_score\n" + "".join(f"{index},{index / 20}\n" for index in range(10)))
    output_directory = score_directory / "output"
    cli(
        *("map", "--scores", score_directory, "--systems", score_directory / "systems.json", "--row-weights", "1,3"),
        *("--mad-morphs", morphs_path, "--mad-bona-fide", bona_fide_path, "--output", output_directory),
    )
    results = read_results(output_directory)
    assert (output_directory / "MAPCount.txt").read_text() == "\t1\t2\n1\t2\t1\n2\t1\t0\nImage count:\t3"
    assert get_table_values(results, "average") == [[pytest.approx((3 / 6 + 3 * 1 / 6) / 4)]]
    assert get_table_values(results, "systems") == [[2 / 3, 1 / 3, 1], [1 / 3, 0, 0]]
    assert get_table_values(results, "operating-point") == [[2 / 3, 0.1]]
    assert get_table_values(results, "macer") == [[0.5, 0], [0, None]]
    page = (output_directory / "map.html").read_text()
    assert "<b>" not in page
    assert "=one&lt;b&gt;$" in page
    assert page.count('src="data:image/svg') == page.count("src=") == 3
    assert "\n'=one" in (output_directory / "map-systems.csv").read_text()


def test_separate_reading_lets_systems_differ_by_contributor(score_directory):
    assert get_table_values(run_on_score_files(score_directory, reading="separate"), "counts") == [[3, 1], [2, 0]]


@pytest.mark.parametrize(
    ("filename", "content", "expected_message"),
    [
        ("two.txt", "", "no scores"),
        ("two.txt", DISTANCES.replace(".1 .9", "0,1 0,9"), "line 3: '0,1' is not a score"),
        ("two.txt", DISTANCES.replace(".1 .9", "inf .9"), "line 3"),
        ("two.txt", DISTANCES + "m1 a .1 .1", "line 8 repeats"),
        ("two.txt", DISTANCES + "m4 a .1 .1", "one contributor"),
        ("two.txt", DISTANCES + "m4\ta\t\t.1", "line 8: expected"),
        ("two.txt", DISTANCES.replace("m2 c", "m2 d"), "contributor 'c'"),
        ("systems.json", "[]", "names no system"),
        ("systems.json", "{", "not JSON"),
        ("systems.json", '{"two": [0.5, "false"]}', "a number and a boolean"),
        ("systems.json", '{"two": [NaN, false]}', "a number and a boolean"),
        ("systems.json", '{"two": [1, true], "two": [1, false]}', "once"),
        ("systems.json", '{"../two": [1, true]}', "once"),
    ],
)
def test_invalid_score_file_is_rejected(score_directory, filename, content, expected_message):
    (score_directory / filename).write_text(content)
    with pytest.raises(InputError, match=expected_message):
        run_on_score_files(score_directory)


@pytest.mark.parametrize("weights", [[1], [0, 0], [2, -1], [1, np.nan]])
def test_invalid_weights_are_rejected(score_directory, weights):
    with pytest.raises(InputError, match="Give 2 row weights"):
        run_on_score_files(score_directory, row_weights=weights)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"scores": Path("scores")}, "Give either"),
        ({"scores": Path("scores"), "systems": Path("systems.json"), "matchers": ["dlib"]}, "Give either"),
        ({"morphs": Path("morphs.csv"), "probes": Path("probes"), "mad_threshold": 0}, "--mad-morphs"),
    ],
)
def test_invalid_combination_of_options_is_rejected(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        AttackPotentialOptions(**options)


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    scores=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4),
    separator=st.sampled_from(["\t", " ", "   "]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r", "\t\t\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_score_file_is_read_exactly_in_any_text_format(tmp_path_factory, scores, separator, line_ending, encoding):
    path = tmp_path_factory.getbasetemp() / "scores.txt"
    lines = [separator.join(["é", subject_id, *map(repr, scores)]) + line_ending for subject_id in "ab"]
    path.write_bytes("".join(lines).encode(encoding))
    parsed = {subject_id: attempts.tolist() for subject_id, attempts in read_score_file(path)["é"].items()}
    assert parsed == {"a": scores, "b": scores}


def test_score_files_written_from_images_reproduce_the_matrix(cli, tmp_path):
    morphs = [row for row in GROUND_TRUTH if len(row["enrolled"].split()) == 2]
    lines = ["file,subject"]
    (tmp_path / "probes").mkdir()
    for morph in morphs:
        for subject_id in morph["enrolled"].split():
            lines.append(f"{SAMPLE_DIRECTORY / morph['file']},{subject_id}")
            shutil.copy(SAMPLE_DIRECTORY / "gallery" / f"{subject_id}.jpg", tmp_path / "probes")
    (tmp_path / "empty.jpg").touch()
    lines += [f"empty.jpg,{subject_id}" for subject_id in morphs[0]["enrolled"].split()]
    (tmp_path / "morphs.csv").write_text("\n".join(lines))
    output_directory = tmp_path / "output"

    arguments = ["--morphs", "morphs.csv", "--probes", "probes", "--matcher", "dlib", "--output", output_directory]
    process = cli("map", *arguments, cwd=tmp_path)

    assert "too few to show 0.1% FAR" in process.stderr
    assert "'empty.jpg' (empty_file)" in process.stderr
    ((accepted_count,),) = get_table_values(read_results(output_directory), "counts")
    assert 0 < accepted_count <= len(morphs)
    assert (output_directory / "MAP.txt").read_text().endswith(f"Image count:\t{len(morphs) + 1}")
    reproduced = run_on_score_files(output_directory / "scores", "FRS_Info.json")
    assert get_table_values(reproduced, "counts") == [[accepted_count]]
