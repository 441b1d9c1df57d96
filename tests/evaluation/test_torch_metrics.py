"""The parts of the evaluation that need PyTorch: image quality metrics, and a generator with dropout enabled."""

from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
import torchvision
from skimage.metrics import structural_similarity
from torchmetrics.functional.image import peak_signal_noise_ratio

from demorphctl.errors import InputError
from demorphctl.evaluation.model_loader import ModelLoader
from demorphctl.evaluation.paper.image_quality import WEIGHT_FILENAMES, WEIGHT_HASHES, QualityMeter
from demorphctl.evaluation.paper.measurements import compute_psnr
from demorphctl.faces.face import AlignedFace
from demorphctl.files import hash_file
from demorphctl.training.config import read_training_config
from demorphctl.training.networks import DcGan
from demorphctl.training.run_directory import TrainingRun

IMAGE = np.random.default_rng(0).integers(40, 200, (32, 32, 3), np.uint8).repeat(8, 0).repeat(8, 1)
NOISY_IMAGE = IMAGE + np.random.default_rng(1).integers(0, 40, IMAGE.shape, np.uint8)


@pytest.fixture(autouse=True)
def empty_weight_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("a download was attempted"))


def create_training_run(directory: Path, dropout: float) -> str:
    config = read_training_config(None, preset="compact", data=directory, widths=(8, 8, 8, 8), dropout=dropout)
    run = TrainingRun(directory)
    run.initialize(config)
    torch.manual_seed(0)
    network = DcGan(config, directory, pretrained=False)
    for parameter in network.parameters():  # With its initial weights, the generator almost copies its input.
        torch.nn.init.normal_(parameter, std=0.1)
    run.save_best_weights(network, step=1)
    return str(directory)


def test_metrics_without_cached_weights_are_unavailable():
    assert QualityMeter().unavailable_metrics.keys() == {"LPIPS", "FID"}


def test_psnr_agrees_with_torchmetrics():
    expected = peak_signal_noise_ratio(torch.tensor(IMAGE).float(), torch.tensor(NOISY_IMAGE).float(), data_range=255)
    assert compute_psnr(IMAGE, NOISY_IMAGE) == pytest.approx(float(expected))


def test_ssim_agrees_with_scikit_image():
    expected = structural_similarity(
        IMAGE, NOISY_IMAGE, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
    )
    # The two libraries treat the border differently.
    assert QualityMeter().compute_ssim(IMAGE, NOISY_IMAGE) == pytest.approx(expected, abs=0.01)


def test_fid_agrees_with_the_frechet_formula():
    rng = np.random.default_rng(0)
    real = rng.normal(0, 1, (30, 4))
    generated = rng.normal(1, 2, (40, 4))
    real_covariance = np.cov(real.T)
    generated_covariance = np.cov(generated.T)
    cross_term = scipy.linalg.sqrtm(real_covariance @ generated_covariance).real
    mean_term = np.sum((real.mean(0) - generated.mean(0)) ** 2)
    expected = mean_term + np.trace(real_covariance + generated_covariance - 2 * cross_term)
    assert QualityMeter.compute_fid(real, generated) == pytest.approx(expected)


def test_weights_with_another_hash_are_not_unpickled(tmp_path, monkeypatch):
    cache_directory = tmp_path / "hub" / "checkpoints"
    cache_directory.mkdir(parents=True)
    for filename in WEIGHT_FILENAMES.values():
        torch.save({}, cache_directory / filename)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a file was unpickled"))
    reasons = QualityMeter().unavailable_metrics
    assert all(sha256 in reasons[metric] for metric, sha256 in WEIGHT_HASHES.items())


def test_lpips_uses_cached_alexnet_weights(tmp_path, monkeypatch):
    with torch.device("meta"):
        state_dict = torchvision.models.alexnet().state_dict()
    torch.manual_seed(0)
    weights = {
        name: 0.05 * torch.randn(tensor.shape) if name.startswith("features") else torch.zeros(()).expand(tensor.shape)
        for name, tensor in state_dict.items()
    }
    cache_directory = tmp_path / "hub" / "checkpoints"
    cache_directory.mkdir(parents=True)
    torch.save(weights, cache_directory / WEIGHT_FILENAMES["LPIPS"])
    monkeypatch.setitem(WEIGHT_HASHES, "LPIPS", hash_file(cache_directory / WEIGHT_FILENAMES["LPIPS"]))
    meter = QualityMeter()
    assert meter.compute_lpips(IMAGE, IMAGE) == 0
    assert 0 < meter.compute_lpips(IMAGE, NOISY_IMAGE) < meter.compute_lpips(IMAGE, 255 - IMAGE)


def test_dropout_output_is_determined_by_the_seed(tmp_path):
    run_directory = create_training_run(tmp_path / "run", dropout=0.3)
    morph = AlignedFace(IMAGE, np.zeros((468, 2), np.float32))

    def reconstruct_morph(seed: int) -> list[np.ndarray]:
        (demorpher,) = ModelLoader("cpu").load_dropout_demorphers([run_directory], seed).values()
        return demorpher.reconstruct(morph)

    expected = reconstruct_morph(seed=0)
    assert np.array_equal(reconstruct_morph(seed=0), expected)
    assert not np.array_equal(reconstruct_morph(seed=1), expected)


def test_run_trained_without_dropout_is_rejected(tmp_path):
    run_directory = create_training_run(tmp_path / "run", dropout=0)
    with pytest.raises(InputError, match="without dropout"):
        ModelLoader("cpu").load_dropout_demorphers([run_directory], seed=0)
