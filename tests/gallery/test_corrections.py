"""Corrections: a changed row supersedes the old one, which stays in the history."""

import json
import shutil

import pytest

from demorphctl import api
from tests import sample
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import copy_photo, find_files_containing, write_csv_file

FIRST_PHOTO = SAMPLE_DIRECTORY / "live" / "S043.jpg"
SECOND_PHOTO = SAMPLE_DIRECTORY / "live" / "S001.jpg"
THIRD_PHOTO = SAMPLE_DIRECTORY / "live" / "S002.jpg"


def list_added_portraits(workspace, **options):
    """Return (subject id, status, *metadata values) for each portrait that is not part of the sample."""
    return sorted(
        (record.subject, "superseded" if record.replaced_at else "current", *record.details.values())
        for record in api.list_portraits(workspace, **options)
        if record.subject not in sample.SUBJECT_IDS
    )


def write_gallery_table(directory, *rows):
    return write_csv_file(directory / "people.csv", ("file", "subject", "Document"), *rows)


def test_corrected_row_supersedes_the_old_row(workspace, populated_cli, tmp_path):
    photo = copy_photo(tmp_path / "a.jpg", FIRST_PHOTO)
    api.enrol(workspace, [write_gallery_table(tmp_path, ("a.jpg", "wrong", "X1"))])
    stderr = populated_cli("gallery", "add", "-q", write_gallery_table(tmp_path, ("a.jpg", "right", "X1"))).stderr
    assert "was enrolled as wrong, and is now right" in stderr

    table_path = write_gallery_table(tmp_path, ("a.jpg", "right", "X2"))
    assert api.enrol(workspace, [table_path]).files == {"corrected": 1}
    assert api.enrol(workspace, [table_path]).files == {"unchanged": 1}
    assert list_added_portraits(workspace) == [("right", "current", "X2")]
    assert list_added_portraits(workspace, replaced=True) == [
        ("right", "current", "X2"),
        ("right", "superseded", "X1"),
        ("wrong", "superseded", "X1"),
    ]
    assert "Document: X1" in populated_cli("gallery", "list", "--history").stdout

    # The file's stem gives the subject id `a`, which must not override the id from the table.
    assert api.enrol(workspace, [photo]).files == {"unchanged": 1}

    api.remove_subjects(workspace, ["right"])
    assert list_added_portraits(workspace, replaced=True) == []
    assert find_files_containing(workspace.home, b'"X1"', b'"X2"') == []
    assert list(api.Verification(workspace).faults()) == []


def test_reused_file_name_does_not_supersede_another_subject(workspace, tmp_path):
    for subject_id, photo in (("monday", FIRST_PHOTO), ("tuesday", SECOND_PHOTO)):
        copy_photo(tmp_path / "1.jpg", photo)
        api.enrol(workspace, [write_gallery_table(tmp_path, ("1.jpg", subject_id, ""))])
    assert list_added_portraits(workspace) == [("monday", "current"), ("tuesday", "current")]


@pytest.mark.parametrize("is_enrolled_after_move", [True, False])
def test_replaced_file_is_recognized_after_its_directory_moves(workspace, tmp_path, is_enrolled_after_move):
    old_directory = tmp_path / "old"
    for subject_id, photo in (("ann", FIRST_PHOTO), ("bob", SECOND_PHOTO), ("cy", THIRD_PHOTO)):
        copy_photo(old_directory / f"{subject_id}.jpg", photo)
    api.enrol(workspace, [old_directory])
    new_directory = old_directory.rename(tmp_path / "new")
    if is_enrolled_after_move:
        assert api.enrol(workspace, [new_directory]).files == {"unchanged": 3}

    copy_photo(new_directory / "ann.jpg", SAMPLE_DIRECTORY / "live" / "S005.jpg")
    assert api.enrol(workspace, [new_directory]).files == {"enrolled": 1, "unchanged": 2}
    assert list_added_portraits(workspace, replaced=True) == [
        ("ann", "current"),
        ("ann", "superseded"),
        ("bob", "current"),
        ("cy", "current"),
    ]


def test_rename_reassigns_a_portrait_but_a_copy_adds_a_subject(workspace, tmp_path):
    directory = tmp_path / "in"
    photo = copy_photo(directory / "wrong.jpg", FIRST_PHOTO)
    api.enrol(workspace, [directory])
    photo = photo.rename(directory / "right.jpg")
    api.enrol(workspace, [directory])
    assert list_added_portraits(workspace) == [("right", "current")]

    shutil.copy2(photo, directory / "alias.jpg")
    api.enrol(workspace, [directory])
    assert list_added_portraits(workspace) == [("alias", "current"), ("right", "current")]


@pytest.mark.parametrize("directory_names", [["."], ["Q2", "Q3"]], ids=["one run", "two runs"])
def test_directories_with_equal_names_merge_only_if_their_faces_match(workspace, tmp_path, directory_names):
    photo_by_directory = {
        "Q2/2019": SECOND_PHOTO,
        "Q3/2019": FIRST_PHOTO,
        "Q2/ann": THIRD_PHOTO,
        "Q3/ann": SAMPLE_DIRECTORY / "gallery" / "S002.jpg",
    }
    for directory, photo in photo_by_directory.items():
        copy_photo(tmp_path / "in" / directory / "photo.jpg", photo)
    summaries = [api.enrol(workspace, [tmp_path / "in" / name], "folder") for name in directory_names]
    assert sum(summary.files["refused"] for summary in summaries) == 1
    assert list_added_portraits(workspace) == [("2019", "current"), ("ann", "current"), ("ann", "current")]


def test_erased_portrait_is_not_enrolled_again(workspace, populated_cli, tmp_path):
    retained_photo = copy_photo(tmp_path / "a", FIRST_PHOTO)
    erased_photo = copy_photo(tmp_path / "b", SECOND_PHOTO)
    table_path = write_gallery_table(tmp_path, (retained_photo, "ann", "a"), (erased_photo, "ann", "b"))
    api.enrol(workspace, [table_path])
    assert "Erased 1 portrait" in populated_cli("gallery", "remove", "--portrait", erased_photo).stderr

    assert api.enrol(workspace, [table_path]).files == {"unchanged": 1, "erased": 1}
    records = json.loads(populated_cli("gallery", "list", "--portraits", "--json").stdout)
    assert [record["details"] for record in records if record["subject"] == "ann"] == [{"Document": "a"}]
    with pytest.raises(api.DemorphError, match="no portrait"):
        api.remove_portraits(workspace, ["0123"])
    assert list(api.Verification(workspace).faults()) == []
