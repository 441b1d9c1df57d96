"""What makes results comparable with other work: `--outputs`, the paper's figures and rule, and the default split."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from demorphctl.catalog.install import install_matcher
from demorphctl.errors import InputError
from demorphctl.evaluation.attack.image_scoring import read_morph_files
from demorphctl.evaluation.paper.measurements import IdentityScores
from demorphctl.evaluation.paper.output_files import find_output_files
from demorphctl.evaluation.paper.published_figures import PUBLISHED_FIGURES
from demorphctl.evaluation.paper.trained_subjects import TRAINED_LONDON_IDS
from demorphctl.evaluation.results.document import EvaluationResults
from demorphctl.evaluation.workflow import EvaluationOptions, _select_evaluated_split
from demorphctl.faces.embedding import load_embedding_model
from demorphctl.models.runtime import Runtime
from demorphctl.training.datasets import read_dataset
from tests.conftest import SAMPLE_DIRECTORY
from tests.evaluation.test_paper_protocol import get_row
from tests.sample import GROUND_TRUTH, load_sample_face, load_sample_portrait

MORPHS = [row for row in GROUND_TRUTH if len(row["enrolled"].split()) == 2]


def get_portrait_path(subject_id):
    return SAMPLE_DIRECTORY / "gallery" / f"{subject_id}.jpg"


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.fixture
def morph_table(tmp_path):
    lines = ["morph,source_1,source_2"]
    for row in MORPHS:
        paths = [SAMPLE_DIRECTORY / row["file"], get_portrait_path(row["applicant"]), get_portrait_path(row["hidden"])]
        lines.append(",".join(map(str, paths)))
    (tmp_path / "morphs.csv").write_text("\n".join(lines))
    return tmp_path / "morphs.csv"


def test_true_faces_as_outputs_score_perfectly_and_missing_files_are_misses(cli, morph_table, tmp_path):
    for row in MORPHS[:-1]:
        stem = Path(row["file"]).stem
        (tmp_path / "oracle" / stem).mkdir(parents=True)
        shutil.copy(get_portrait_path(row["hidden"]), tmp_path / "oracle" / stem / "face_1.jpg")
        shutil.copy(get_portrait_path(row["applicant"]), tmp_path / "oracle" / stem / "face_2.jpg")
        shutil.copy(get_portrait_path(row["hidden"]), tmp_path / "oracle" / f"{stem}_face_hidden.jpg")

    process = cli("evaluate", morph_table, "--outputs", "oracle", "--matcher", "dlib", "--output", "out", cwd=tmp_path)

    assert "Output files that oracle (files) lacks: 3." in process.stderr
    results = EvaluationResults.model_validate_json((tmp_path / "out" / "evaluation.json").read_text())
    assert not any(row.keys["model"].startswith("compact") for row in results["closeness"].rows)
    max_rate = pytest.approx(1 - 1 / len(MORPHS))
    for mode in ("reference-free", "differential"):
        assert get_row(results, "closeness", model="oracle (files)", mode=mode)["identity, dlib"].value == max_rate
    for impostor in ("nearest face", "other contributor"):
        figures = get_row(results, "tmr-reference-free", model="oracle (files)", impostor=impostor)
        assert figures["TMR at 10% FMR"].value == max_rate
    assert get_row(results, "paper", model="oracle (files)")["TMR at 10% FMR, authors' impostor"].value == max_rate


def test_outputs_of_morphs_with_one_name_are_told_apart_by_directory(tmp_path):
    morph_paths = [Path("/set/opencv/1_2.jpg"), Path("/set/stylegan/1_2.png")]
    create_files(tmp_path, "opencv/1_2/face_1.png", "stylegan/1_2-face_1.jpg", "notes.txt")
    output_files = find_output_files(tmp_path, morph_paths)
    assert output_files.modes == ("reference-free",)
    assert [output_files.paths[path]["face_1"].suffix for path in morph_paths] == [".png", ".jpg"]


@pytest.mark.parametrize(
    ("filenames", "expected_message"),
    [
        (["1_2/face_1.png"], "fit both"),
        (["a/1_2/face_1.png", "a/1_2_face_1.jpg"], "the same face"),
        (["3_4/face_1.png"], "holds no output"),
    ],
)
def test_ambiguous_or_unrelated_outputs_are_rejected(tmp_path, filenames, expected_message):
    create_files(tmp_path, *filenames)
    with pytest.raises(InputError, match=expected_message):
        find_output_files(tmp_path, [Path("/a/1_2.jpg"), Path("/b/1_2.jpg")])


def test_authors_impostor_is_the_other_contributor_of_the_paired_output():
    source_scores = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.3, 0.7], [0.6, 0.4]]])  # The second morph's are swapped.
    scores = IdentityScores(source_scores, source_scores, np.zeros(2))
    assert scores.genuine_scores.tolist() == [[0.9, 0.8], [0.6, 0.7]]
    assert scores.other_contributor_scores.tolist() == [[0.1, 0.2], [0.4, 0.3]]


def test_published_figures_give_the_papers_averages():
    means = np.mean(list(PUBLISHED_FIGURES.values()), axis=0)
    assert means[1:6] == pytest.approx([0.4380, 0.3992, 0.4025, 0.6166, 18.0276], abs=2e-4)


@pytest.mark.parametrize(
    ("options", "expected_morphs"),
    [
        ({}, ["004_009", "009_011"]),
        ({"split": "all"}, ["003_004", "004_009", "009_011"]),
        ({"outputs": [Path("other")]}, ["003_004", "004_009", "009_011"]),
    ],
)
def test_default_split_excludes_people_whom_a_bundled_model_was_trained_on(tmp_path, options, expected_morphs):
    create_files(tmp_path, "m/003_004.jpg", "m/004_009.jpg", "m/009_011.jpg")
    create_files(tmp_path, *(f"london/{subject_id}_03.jpg" for subject_id in ("003", "004", "009", "011")))
    results = EvaluationResults(title="")
    dataset, _ = _select_evaluated_split(read_dataset(tmp_path), EvaluationOptions(data=tmp_path, **options), results)
    assert [morph.path.stem for morph in dataset.morphs] == expected_morphs
    assert bool(results.warnings) == (len(expected_morphs) < 3)


def test_trained_london_ids_are_the_train_split(external_data_directory):
    with (external_data_directory / "data" / "frll" / "people.csv").open(newline="") as file:
        assert {row["id"] for row in csv.DictReader(file) if row["split"] == "train"} == TRAINED_LONDON_IDS


def test_map_reads_the_table_of_train_and_evaluate(cli, morph_table, tmp_path):
    (tmp_path / "probes").mkdir()
    for row in MORPHS:
        for subject_id in (row["applicant"], row["hidden"]):
            shutil.copy(get_portrait_path(subject_id), tmp_path / "probes")
    cli("map", "--morphs", morph_table, "--probes", "probes", "--matcher", "dlib", "--output", "out", cwd=tmp_path)
    lines = [line.split("\t") for line in (tmp_path / "out" / "scores" / "dlib.txt").read_text().splitlines()]
    assert {(Path(morph_id).name, subject_id) for morph_id, subject_id, _ in lines} == {
        (Path(row["file"]).name, row[column]) for row in MORPHS for column in ("applicant", "hidden")
    }


def test_map_takes_a_contributors_id_from_the_table_the_file_or_the_directory(tmp_path):
    create_files(tmp_path, "m/1.jpg", "m/2.jpg", "ann/1.jpg", "bob.jpg", "004_03.jpg")
    table = "morph,source_1,source_2,person_1\nm/1.jpg,ann/1.jpg,bob.jpg,\nm/2.jpg,bob.jpg,004_03.jpg,robert\n"
    (tmp_path / "morphs.csv").write_text(table)
    morphs = read_morph_files(tmp_path / "morphs.csv", None, {"ann", "bob"})
    contributor_ids = {morph_id: morph.contributor_ids for morph_id, morph in morphs.items()}
    assert contributor_ids == {"m/1.jpg": ["ann", "bob"], "m/2.jpg": ["robert", "004"]}


def test_edgeface_has_no_download(tmp_path):
    with pytest.raises(InputError, match=r"no download.*edgeface_xs\.onnx"):
        install_matcher("edgeface-xs", None, tmp_path / "model")


def test_edgeface_is_recognized_by_its_file_and_separates_people(external_data_directory, tmp_path):
    model = install_matcher(None, external_data_directory / "models" / "edgeface-xs", tmp_path / "model")
    assert "non-commercial" in model.manifest.licence
    matcher = load_embedding_model(model, Runtime())
    probe = matcher.embed(load_sample_face("live/S010.jpg"))
    assert (
        probe @ matcher.embed(load_sample_portrait("S010")) > 0.5 > probe @ matcher.embed(load_sample_portrait("S001"))
    )
