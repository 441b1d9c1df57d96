"""Discovery of datasets on disk, and their split by subject."""

import math
from itertools import combinations
from pathlib import Path

import pytest

from demorphctl.errors import InputError
from demorphctl.training.datasets import read_dataset, validate_disjoint_subjects

SUBJECT_IDS = [f"{number:03}" for number in range(1, 11)]


def create_files(directory: Path, relative_paths: list[str]) -> Path:
    """Create each file with its relative path as its content, and return `directory`."""
    for relative_path in relative_paths:
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_text(relative_path)
    return directory


@pytest.fixture
def chained_morph_dataset(tmp_path):
    morphs = ["001_002.jpg", "002_003.jpg", "003_010.jpg", "004_010.jpg"]
    sources = [f"{subject_id}_03.jpg" for subject_id in SUBJECT_IDS]
    return read_dataset(create_files(tmp_path / "set", morphs + sources))


@pytest.mark.parametrize("pattern", ["morph_opencv/{}_{}.jpg", "mordiff/morphed_{}_03_and_{}_03.png"])
def test_public_morph_set_is_split_by_subject(tmp_path, pattern):
    morphs = [pattern.format(*pair) for pair in combinations(SUBJECT_IDS, 2)]
    sources = [f"raw/{subject_id}_{expression}.jpg" for subject_id in SUBJECT_IDS for expression in ("03", "08")]
    dataset = read_dataset(create_files(tmp_path, morphs + sources))
    assert {morph.method for morph in dataset.morphs} == {pattern.split("/")[0]}
    assert [path.name for path in dataset.morphs[0].source_paths] == ["001_03.jpg", "002_03.jpg"]
    train_set, test_set = dataset.split(seed=0)
    assert len(train_set.portraits) == 6
    assert len(test_set.portraits) == 4
    assert train_set.portraits.keys().isdisjoint(test_set.portraits)
    assert len(train_set.morphs) == math.comb(6, 2)
    assert len(test_set.morphs) == math.comb(4, 2)


def test_split_file_in_the_authors_format_assigns_the_subjects(chained_morph_dataset, tmp_path):
    split_file = tmp_path / "id_split.csv"
    split_file.write_text("ID,is_train\n1,1\n2,1\n3,0\n10,0\n")
    train_set, test_set = chained_morph_dataset.split(seed=0, split_file=split_file)
    assert [morph.subject_ids for morph in train_set.morphs] == [("001", "002")]
    assert [morph.subject_ids for morph in test_set.morphs] == [("003", "010")]


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [("1,1\n001,0", "another value of is_train"), ("1,maybe", "write 1 for"), ("1,1\n77,0", "ids are the same")],
)
def test_invalid_split_file_is_rejected(chained_morph_dataset, tmp_path, rows, expected_message):
    split_file = tmp_path / "id_split.csv"
    split_file.write_text(f"ID,is_train\n{rows}")
    with pytest.raises(InputError, match=expected_message):
        chained_morph_dataset.split(seed=0, split_file=split_file)


def test_public_morph_set_without_sources_needs_a_source_directory(tmp_path):
    morph_directory = create_files(tmp_path / "set", ["001_002.jpg"])
    source_directory = create_files(tmp_path / "london", ["001_03.jpg", "002_03.jpg"])
    with pytest.raises(InputError, match=r"001_03\.jpg"):
        read_dataset(morph_directory)
    assert read_dataset(morph_directory, source_directory).morphs[0].subject_ids == ("001", "002")


def test_portraits_under_a_relative_path_are_grouped_by_directory_or_london_id(tmp_path, monkeypatch):
    create_files(tmp_path / "people", ["a.jpg", "b/1.jpg", "b/2.jpg", "007_03.jpg", "007_08.jpg", "notes.txt"])
    monkeypatch.chdir(tmp_path)
    portraits = read_dataset(Path("people")).portraits
    assert {subject_id: len(paths) for subject_id, paths in portraits.items()} == {"a": 1, "b": 2, "007": 2}


def test_morph_table_paths_are_relative_to_the_table(tmp_path):
    table_path = create_files(tmp_path, ["m.jpg", "a.jpg", "b.jpg"]) / "set.csv"
    table_path.write_text("Morph;Source_1;Source_2\nm.jpg;a.jpg;b.jpg\n")
    assert read_dataset(table_path).morphs[0].source_paths == (tmp_path / "a.jpg", tmp_path / "b.jpg")
    (tmp_path / "b.jpg").unlink()
    with pytest.raises(InputError, match="row 2, column source_2"):
        read_dataset(table_path)


def test_validation_set_that_shares_a_subject_id_is_rejected(tmp_path):
    train_set = read_dataset(create_files(tmp_path / "train", ["a.jpg", "b.jpg"]))
    validation_set = read_dataset(create_files(tmp_path / "validation", ["b.png"]))
    with pytest.raises(InputError, match="b is in both"):
        validate_disjoint_subjects(train_set, validation_set)


def test_validation_set_that_shares_a_photo_is_rejected(tmp_path):
    train_set = read_dataset(create_files(tmp_path / "train", ["a.jpg", "b.jpg"]))
    (tmp_path / "validation").mkdir()
    (tmp_path / "train" / "a.jpg").copy(tmp_path / "validation" / "c.jpg")
    with pytest.raises(InputError, match="same photo"):
        validate_disjoint_subjects(train_set, read_dataset(tmp_path / "validation"))
