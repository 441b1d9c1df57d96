import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demorphctl.errors import InputError
from demorphctl.inputs.file_listing import escape_filename, find_files
from demorphctl.inputs.limits import MAX_DIRECTORY_DEPTH


def create_files(root: Path, *names: str) -> Path:
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return root


def list_names(*paths: Path) -> list[str]:
    return [file.name for file in find_files(paths).files]


def test_files_are_listed_in_order_of_escaped_name(tmp_path):
    create_files(
        tmp_path, "b/x.jpg", "a/x.jpg", "no suffix", "李.png", ".hidden.JPG", os.fsdecode(b"\xff.jpg"), "a\n\x1b[2J"
    )
    assert list_names(tmp_path) == [
        ".hidden.JPG",
        r"\xff.jpg",
        "a/x.jpg",
        r"a\x0a\x1b[2J",
        "b/x.jpg",
        "no suffix",
        "李.png",
    ]
    assert all(
        escape_filename(os.fsdecode(file.path.read_bytes())) == file.name for file in find_files([tmp_path]).files
    )


def test_ignored_files_are_skipped_unless_passed_explicitly(tmp_path):
    ignored_names = ["Thumbs.db", "desktop.ini", ".DS_Store", "._x.jpg", ".x.jpg.Ab3dEf", "x.jpg.part", "@eaDir/x.jpg"]
    os.mkfifo(create_files(tmp_path, "x.jpg", *ignored_names) / "pipe")
    assert list_names(tmp_path) == ["x.jpg"]
    assert find_files([tmp_path]).skipped_count == len(ignored_names) + 1
    assert list_names(tmp_path / "x.jpg.part") == ["x.jpg.part"]


def test_duplicate_names_are_prefixed_with_parent_directories(tmp_path):
    create_files(tmp_path, "mon/in/x.jpg", "tue/in/x.jpg", "tue/in/y.jpg")
    expected = ["mon/in/x.jpg", "tue/in/x.jpg", "y.jpg"]
    assert list_names(tmp_path / "mon/in", tmp_path / "tue/in") == expected
    assert list_names(*tmp_path.glob("*/in/*")) == expected


def test_file_under_several_arguments_is_listed_once(tmp_path):
    create_files(tmp_path, "a/x.jpg")
    assert list_names(tmp_path, tmp_path / "a", tmp_path / "a/../a/x.jpg", tmp_path) == ["a/x.jpg"]


def test_symlinks_are_followed_once_and_listed_if_broken(tmp_path):
    root = create_files(tmp_path, "in/z/x.jpg", "elsewhere/y.jpg") / "in"
    links = {"z/loop": "..", "alias": "z", "out": "../elsewhere", "broken.jpg": "nowhere", "self.jpg": "self.jpg"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert list_names(root) == ["broken.jpg", "out/y.jpg", "self.jpg", "z/x.jpg"]
    assert find_files([root]).problems == []


def test_directory_beyond_max_depth_is_reported(tmp_path):
    listing = find_files(
        [create_files(tmp_path, "d/" * MAX_DIRECTORY_DEPTH + "x.jpg", "d/" * (MAX_DIRECTORY_DEPTH + 1) + "y.jpg")]
    )
    assert [file.path.name for file in listing.files] == ["x.jpg"]
    assert "directories deep" in listing.problems[0]


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read any directory")
def test_a_unreadable_folder_is_reported_and_the_rest_is_listed(tmp_path):
    (create_files(tmp_path, "unreadable/x.jpg", "y.jpg") / "unreadable").chmod(0)
    listing = find_files([tmp_path])
    (tmp_path / "unreadable").chmod(0o700)
    assert [file.name for file in listing.files] == ["y.jpg"]
    assert "unreadable was not read" in listing.problems[0]


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read any directory")
def test_symlink_into_unreadable_directory_is_listed_as_a_file(tmp_path):
    create_files(tmp_path, "unreadable/x.jpg")
    (tmp_path / "link.jpg").symlink_to("unreadable/x.jpg")
    (tmp_path / "unreadable").chmod(0)
    try:
        assert list_names(tmp_path / "link.jpg") == ["link.jpg"]
    finally:
        (tmp_path / "unreadable").chmod(0o700)


def test_missing_path_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="nowhere cannot be read"):
        find_files([tmp_path / "nowhere"])


@settings(derandomize=True, deadline=None)
@given(
    st.sets(st.lists(st.sampled_from(["\\", "x", "85", "u00", "\x85", "\udc85", "\n", "0a", "\u202e"])).map("".join))
)
def test_escaped_names_are_printable_and_distinct(names):
    escaped_names = {escape_filename(name) for name in names}
    assert len(escaped_names) == len(names)
    assert all(name.isprintable() for name in escaped_names)
