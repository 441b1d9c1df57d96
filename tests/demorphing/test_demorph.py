"""`demorph` and `api.demorph_image`, with the bundled models."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from demorphctl import api
from demorphctl.demorphing.batch import build_directory_name
from demorphctl.errors import InputError, ModelError, Reason, UnusablePhotoError
from demorphctl.inputs.file_listing import escape_filename
from demorphctl.inputs.generated_images import is_generated_image
from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY
from demorphctl.models.runtime import Runtime
from tests.conftest import SAMPLE_DIRECTORY
from tests.sample import compute_embedding, load_sample_models, load_sample_portrait

MORPH_PATH = SAMPLE_DIRECTORY / "flagged" / "photo-02.jpg"
REFERENCE_PATH = SAMPLE_DIRECTORY / "live" / "S010.jpg"


def test_reference_gives_the_hidden_face_with_no_workspace(cli, tmp_path):
    process = cli("demorph", MORPH_PATH, "--reference", REFERENCE_PATH, "--device", "cpu", "--output", tmp_path / "out")

    paths = list(map(Path, process.stdout.splitlines()))
    assert paths == [tmp_path / "out" / "photo-02" / name for name in ("face_hidden.jpg", "contact_sheet.jpg")]
    assert all(is_generated_image(path.read_bytes()) for path in paths)
    assert not cli.home.exists()
    with Image.open(paths[0]) as image:
        embedding = compute_embedding(load_sample_models().detector.fit_landmarks(np.asarray(image)))
    hidden, applicant = (embedding @ compute_embedding(load_sample_portrait(name)) for name in ("S012", "S010"))
    assert hidden > applicant


def test_batch_overwrites_nothing_and_continues_after_unusable_photos(cli, tmp_path):
    photo_names = ["a/photo.jpg", "b/photo.jpg", "face_1.jpg", "face_1.png", "face_1/face_1.jpg"]
    for name in photo_names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(MORPH_PATH, tmp_path / name)
    (tmp_path / "empty.jpg").touch()
    Image.new("RGB", (64, 64)).save(tmp_path / "blank.png")

    process = cli(
        "demorph", "missing.jpg", "empty.jpg", "blank.png", *photo_names, "--output", ".", cwd=tmp_path, code=2
    )

    paths = [tmp_path / line for line in process.stdout.splitlines()]
    assert len(set(paths)) == 3 * len(photo_names)
    assert [path.name for path in paths] == ["face_1.jpg", "face_2.jpg", "contact_sheet.jpg"] * len(photo_names)
    assert all(is_generated_image(path.read_bytes()) for path in paths)
    assert {(tmp_path / name).read_bytes() for name in photo_names} == {MORPH_PATH.read_bytes()}
    for expected_message in ("missing.jpg: There is no such file", "empty_file", "blank.png: No face"):
        assert expected_message in process.stderr


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(st.sampled_from("./aé\n"), min_size=1, max_size=8) | st.text(min_size=1))
@example("...jpg")
@example("é" * 200)
def test_directory_name_stays_inside_the_output_directory(photo_name):
    name = Path(build_directory_name(escape_filename(photo_name)))
    assert not name.is_absolute()
    assert name.parts
    assert all(not part.startswith(".") and len(part.encode()) <= 240 for part in name.parts)


def test_path_image_and_array_give_the_same_faces_from_one_loaded_model(monkeypatch):
    with Image.open(MORPH_PATH) as image:
        pixels = np.asarray(image)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 2
    mirrored_file = io.BytesIO()
    Image.fromarray(pixels[:, ::-1]).save(mirrored_file, "PNG", exif=exif)
    expected = api.demorph_image(str(MORPH_PATH))
    monkeypatch.delattr(Runtime, "load_network")

    with Image.open(MORPH_PATH) as image, Image.open(mirrored_file) as mirrored_image:
        for source in (image, mirrored_image, pixels, np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])):
            faces = api.demorph_image(source).faces
            assert list(faces) == ["face_1", "face_2"]
            for name, face in faces.items():
                assert np.abs(np.asarray(face, float) - expected.faces[name]).mean() < 1


def test_generated_face_is_rejected_as_a_path_and_as_an_image(tmp_path):
    path = api.demorph_image(MORPH_PATH).save_images(tmp_path)[0]
    with Image.open(path) as image:
        for source in (path, image):
            with pytest.raises(UnusablePhotoError) as raised:
                api.demorph_image(source)
            assert raised.value.reason == Reason.GENERATED_IMAGE


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"separation": 0.5, "model": "compact-reference-free"}, "no adjustable separation"),
        ({"separation": 0.5, "reference": REFERENCE_PATH}, "omit either"),
        ({"model": "compact-differential"}, "give --reference"),
        ({"model": "compact-reference-free", "reference": REFERENCE_PATH}, "omit --reference"),
        ({"model": "nowhere"}, "no workspace"),
        ({"model": BUNDLED_MODELS_DIRECTORY / "mixture"}, "not a demorpher"),
        ({"device": "abacus"}, "device"),
        ({"reference": np.zeros((64, 64), np.uint8)}, "The reference is unusable"),
        ({"image": np.zeros((64, 64, 3))}, "dtype=float64"),
        ({"image": np.zeros((3, 64, 64), np.uint8)}, r"shape=\(3, 64, 64\)"),
        ({"image": np.zeros((0, 0, 3), np.uint8)}, "0 x 0"),
        ({"image": b"photo"}, "not a bytes"),
    ],
)
def test_invalid_arguments_are_rejected(options, expected_message, tmp_path, monkeypatch):
    monkeypatch.setenv("DEMORPHCTL_HOME", str(tmp_path))
    with pytest.raises((InputError, ModelError), match=expected_message):
        api.demorph_image(**{"image": MORPH_PATH} | options)
