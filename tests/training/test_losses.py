"""Each loss against a worked example, and the identity loss's network against the matcher that it copies."""

import math

import pytest
import torch

from demorphctl.catalog.install import install_matcher
from demorphctl.faces.embedding import load_embedding_model
from demorphctl.models.runtime import Runtime
from demorphctl.training.config import TrainingConfig
from demorphctl.training.identity_network import IdentityNetwork
from demorphctl.training.losses import compute_adversarial_loss, compute_reconstruction_loss
from tests.sample import load_sample_portrait


def make_uniform_faces(*grey_levels: tuple[float, float]) -> torch.Tensor:
    """Return a batch with one pair of uniformly grey 2 x 2 faces for each of `grey_levels`."""
    return torch.tensor(grey_levels).repeat_interleave(3, dim=1)[..., None, None].expand(-1, -1, 2, 2)


@pytest.mark.parametrize(
    ("cross_road", "expected_loss", "expected_first_targets"),
    [("per_morph", (0.1 + 0.2) / 2, [0, 1]), ("per_batch", (0.1 + 1.8) / 2, [0, 0])],
)
def test_cross_road_loss_takes_the_better_pairing(cross_road, expected_loss, expected_first_targets):
    generated = make_uniform_faces((0.1, 1.0), (0.8, 0.0))
    targets = make_uniform_faces((0.0, 1.0), (0.0, 1.0))
    config = TrainingConfig(data=".", cross_road=cross_road, pixel_scale="unit")
    losses, paired_targets = compute_reconstruction_loss(generated, targets, config)
    assert losses["reconstruction"].item() == pytest.approx(expected_loss)
    assert paired_targets[:, 0, 0, 0].tolist() == expected_first_targets


def test_default_pixel_loss_is_on_imagenet_normalized_pixels():
    generated = make_uniform_faces((0.1, 1.0))
    losses, _ = compute_reconstruction_loss(generated, make_uniform_faces((0.0, 1.0)), TrainingConfig(data="."))
    assert losses["pixel"].item() == pytest.approx(0.1 * (1 / 0.229 + 1 / 0.224 + 1 / 0.225) / 3)


@pytest.mark.parametrize(("settings", "expected_loss"), [({}, math.log(2)), ({"adversarial_loss": "l1"}, 1)])
def test_adversarial_loss_is_the_log_loss_or_l1(settings, expected_loss):
    loss = compute_adversarial_loss(torch.zeros(1, 1, 2, 2), TrainingConfig(data=".", **settings), is_real=True)
    assert loss.item() == pytest.approx(expected_loss)


def test_identity_network_reproduces_the_matchers_embedding(external_data_directory, tmp_path):
    model = install_matcher("mobilefacenet", external_data_directory / "models" / "mobilefacenet", tmp_path / "matcher")
    face = load_sample_portrait("S001")
    batch = torch.tensor(face.pixels).permute(2, 0, 1)[None] / 255
    embedding = IdentityNetwork(model.directory, torch.device("cpu"), torch.float32)(batch)[0, 0].numpy()
    assert embedding @ load_embedding_model(model, Runtime()).embed(face) > 0.98
