from pathlib import Path

import pytest

from demorphctl.errors import InputError
from demorphctl.model_installation import ModelRequest, parse_model_request


@pytest.mark.parametrize(
    ("name", "path", "expected"),
    [
        ("custom", None, ModelRequest(None, Path("custom"))),
        ("dlib", None, ModelRequest("dlib", None)),
        ("dcgan-amsl", None, ModelRequest("dcgan-amsl", None)),
        ("missing", None, ModelRequest("missing", None)),
        ("custom", Path("weights"), ModelRequest("custom", Path("weights"))),
    ],
)
def test_name_is_a_source_only_if_it_exists_outside_the_catalog(name, path, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory_name in ("custom", "dlib", "dcgan-amsl"):
        Path(directory_name).mkdir()
    assert parse_model_request(name, path) == expected


def test_request_without_arguments_lists_the_catalog():
    with pytest.raises(InputError, match=r"arcface.*dcgan-amsl"):
        parse_model_request(None, None)
