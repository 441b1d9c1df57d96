"""Training samples that are generated from portraits."""

import pickle

import numpy as np
import pytest

from demorphctl.faces.mtcnn import Mtcnn
from demorphctl.training.config import TrainingConfig
from demorphctl.training.datasets import MorphDataset
from demorphctl.training.samples import SampleDataset
from tests.conftest import SAMPLE_DIRECTORY


@pytest.fixture
def samples(tmp_path):
    """Samples of the paper preset. With two subjects, every sample has the same two source faces."""
    portraits = {subject_id: [SAMPLE_DIRECTORY / "gallery" / f"{subject_id}.jpg"] for subject_id in ("S001", "S002")}
    return SampleDataset(MorphDataset(portraits, []), TrainingConfig(data=tmp_path))


def test_source_face_is_detected_only_for_its_first_sample(samples, monkeypatch):
    detected_images = set()
    original_detect = Mtcnn.detect

    def detect_once(detector, pixels, *arguments):
        assert pixels.tobytes() not in detected_images, "the detector ran twice on the same image"
        detected_images.add(pixels.tobytes())
        return original_detect(detector, pixels, *arguments)

    monkeypatch.setattr(Mtcnn, "detect", detect_once)
    for index in range(3):
        samples[index]
    assert detected_images


def test_sample_depends_only_on_its_index_also_after_pickling(samples):
    (expected_images,), expected_targets = samples[0]
    (other_images,), _ = samples[1]
    assert not np.array_equal(other_images, expected_images)
    for dataset in (samples, pickle.loads(pickle.dumps(samples))):
        (images,), targets = dataset[0]
        np.testing.assert_array_equal(images, expected_images)
        np.testing.assert_array_equal(targets, expected_targets)
