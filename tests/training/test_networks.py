"""The networks of the paper preset."""

import pytest
import torch
from torch.nn import functional as F

from demorphctl.training.config import TrainingConfig
from demorphctl.training.networks import DcGan, Discriminator

SMALL_WIDTHS = (32, 32, 32, 32, 32)


@pytest.mark.parametrize(
    ("settings", "input_channel_count", "output_channel_count"),
    [({"mode": "differential"}, 6, 3), ({"conditioning": "middle"}, 3, 6)],
)
@torch.no_grad()
def test_generator_output_depends_on_the_embedding(
    tiny_clip_directory, tmp_path, settings, input_channel_count, output_channel_count
):
    config = TrainingConfig(data=tmp_path, encoder=str(tiny_clip_directory), widths=SMALL_WIDTHS, **settings)
    network = DcGan(config, tmp_path, pretrained=True).eval()
    images = torch.rand(1, input_channel_count, 256, 256)
    embedding = network.conditioning(images)
    small_images = images[..., :32, :32]
    faces = network.generator(small_images, embedding)
    assert faces.shape == (1, output_channel_count, 32, 32)
    assert not torch.equal(faces, network.generator(small_images, -embedding))


@torch.no_grad()
def test_ablation_without_an_encoder_generates_two_faces(tmp_path):
    network = DcGan(TrainingConfig(data=tmp_path, encoder="none", widths=SMALL_WIDTHS), tmp_path, pretrained=True)
    assert network.conditioning is None
    assert network.eval()(torch.rand(1, 3, 32, 32)).shape == (1, 6, 32, 32)


@torch.no_grad()
def test_default_discriminator_computes_the_pix2pix_patchgan():
    torch.manual_seed(0)
    discriminator = Discriminator(TrainingConfig(data="."))
    morph = torch.rand(1, 3, 256, 256)
    faces = torch.rand(1, 6, 256, 256)

    # pix2pix in functional form: four stride-2 blocks, of which the first has no normalization, and a padded head.
    *block_parameters, head_weight = discriminator.parameters()
    mean = torch.tensor([0.485, 0.456, 0.406] * 3)[:, None, None]
    std = torch.tensor([0.229, 0.224, 0.225] * 3)[:, None, None]
    features = (torch.cat([morph, faces], dim=1) - mean) / std
    for block_index, channel_count in enumerate((64, 128, 256, 512)):
        weight, bias = block_parameters[2 * block_index : 2 * block_index + 2]
        features = F.conv2d(features, weight, bias, stride=2, padding=1)
        assert features.shape[1] == channel_count
        if block_index > 0:
            features = F.instance_norm(features)
        features = F.leaky_relu(features, 0.2)
    expected = F.conv2d(F.pad(features, (1, 0, 1, 0)), head_weight, padding=1)

    assert expected.shape == (1, 1, 16, 16)
    torch.testing.assert_close(discriminator(morph, faces), expected, rtol=0, atol=1e-4)
