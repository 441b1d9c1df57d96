import numpy as np
import pytest

from demorphctl.faces.face import CROP_SIZE
from demorphctl.faces.landmarks import CONTROL_POINTS
from demorphctl.inputs.decoding import read_image
from demorphctl.morphs.blend import MorphParameters, morph_faces
from demorphctl.morphs.capture import simulate_jpeg_compression, simulate_print_scan, simulate_recapture
from demorphctl.morphs.variation import load_bundled_variation_model
from demorphctl.morphs.warp import Warp
from tests.conftest import SAMPLE_DIRECTORY
from tests.sample import SUBJECT_IDS, compute_embedding, load_sample_models, load_sample_portrait


def find_nearest_subjects(face, count=1):
    embedding = compute_embedding(face)
    similarities = [embedding @ compute_embedding(load_sample_portrait(subject_id)) for subject_id in SUBJECT_IDS]
    return {SUBJECT_IDS[index] for index in np.argsort(similarities)[-count:]}


def compute_mean_difference(first, second):
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize("method", ["spline", "delaunay"])
def test_flow_maps_target_landmarks_to_source_landmarks(method):
    source = load_sample_portrait("S002").landmarks
    target = load_sample_portrait("S004").landmarks
    x, y = target[CONTROL_POINTS].round().astype(int).clip(0, CROP_SIZE - 1).T
    mapped_points = target[CONTROL_POINTS] + Warp(target, method).compute_flow(source)[y, x]
    initial_error = np.linalg.norm(target[CONTROL_POINTS] - source[CONTROL_POINTS], axis=1).mean()
    final_error = np.linalg.norm(mapped_points - source[CONTROL_POINTS], axis=1).mean()
    assert final_error < 0.6
    assert final_error < initial_error / 4


@pytest.mark.parametrize("method", ["spline", "delaunay"])
def test_extreme_alpha_reproduces_source(method):
    first = load_sample_portrait("S002")
    second = load_sample_portrait("S004")
    assert compute_mean_difference(morph_faces(first, second, MorphParameters(0, method)).pixels, first.pixels) == 0
    assert compute_mean_difference(morph_faces(first, second, MorphParameters(1, method)).pixels, second.pixels) < 0.01


def test_only_splice_keeps_background_of_first_face():
    first = load_sample_portrait("S003")
    second = load_sample_portrait("S005")
    spliced = morph_faces(first, second, MorphParameters(splice=True))
    blended = morph_faces(first, second, MorphParameters(splice=False))
    background = Warp(spliced.landmarks)(first)[:, :20]
    assert compute_mean_difference(spliced.pixels[:, :20], background) < 0.5
    assert compute_mean_difference(blended.pixels[:, :20], background) > 5
    assert find_nearest_subjects(blended, 2) == {"S003", "S005"}


@pytest.mark.parametrize("degrade", [simulate_jpeg_compression, simulate_print_scan, simulate_recapture])
def test_seeded_degradation_preserves_identity(degrade):
    face = load_sample_portrait("S006")
    degraded = degrade(face.pixels, np.random.default_rng(3))
    assert (degraded == degrade(face.pixels, np.random.default_rng(3))).all()
    assert compute_mean_difference(degraded, face.pixels) > 0.5
    assert find_nearest_subjects(face.with_pixels(degraded)) == {"S006"}


def test_simulated_capture_is_a_different_image_of_same_subject():
    rng = np.random.default_rng(0)
    for subject_id in SUBJECT_IDS[:6]:
        portrait = load_sample_portrait(subject_id)
        capture = load_bundled_variation_model().simulate_capture(portrait, rng)
        assert find_nearest_subjects(capture) == {subject_id}
        assert compute_mean_difference(capture.pixels, portrait.pixels) > 2


def test_morph_command_writes_new_file_only(cli, tmp_path):
    output_path = tmp_path / "morph.png"
    arguments = (SAMPLE_DIRECTORY / "gallery/S003.jpg", SAMPLE_DIRECTORY / "gallery/S005.jpg", "--output", output_path)
    cli("morph", *arguments, "--warp", "delaunay", "--finish", "compress")
    face = load_sample_models().detector.detect_single_face(read_image(output_path)).face
    assert find_nearest_subjects(face, 2) == {"S003", "S005"}
    assert "exists already" in cli("morph", *arguments, code=2).stderr
