"""dc-GAN's encoder, generator and discriminator, assembled for a preset. Input and output pixels are in 0..1.

The attribute names of submodules and parameters are state-dict keys: renaming one breaks stored checkpoints.
"""

from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from demorphctl.faces.face import CROP_SIZE
from demorphctl.training.compact_networks import CompactGenerator, LearnedEncoder, resize_maps
from demorphctl.training.config import (
    FACE_ENCODER,
    IMAGENET_MEAN,
    IMAGENET_STD,
    LEARNED_ENCODER,
    NO_ENCODER,
    TrainingConfig,
)
from demorphctl.training.pixel_normalizer import PixelNormalizer

if TYPE_CHECKING:
    from demorphctl.training.paper_networks import PaperGenerator


class ConditioningEncoder(nn.Module):
    """Applies `encoder` to the morph and, in differential mode, to the reference, and concatenates the embeddings."""

    def __init__(self, encoder: nn.Module, encoder_dim: int, is_differential: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self._image_count = 2 if is_differential else 1
        self.embedding_dim = encoder_dim * self._image_count

    def forward(self, images: Tensor) -> Tensor:
        embeddings: Tensor = self.encoder(images[:, : 3 * self._image_count].reshape(-1, 3, CROP_SIZE, CROP_SIZE))
        return embeddings.reshape(-1, self.embedding_dim)


class DcGan(nn.Module):
    """The generator with its conditioning encoder: the part of dc-GAN that is exported."""

    generator: CompactGenerator | PaperGenerator

    def __init__(self, config: TrainingConfig, run_directory: Path, pretrained: bool) -> None:
        """Load the encoder's published weights if `pretrained`; otherwise the caller loads a checkpoint next."""
        super().__init__()
        self.conditioning = _build_conditioning_encoder(config, run_directory / "encoder", pretrained)
        embedding_dim = self.conditioning.embedding_dim if self.conditioning else 0
        if config.preset == "compact":
            self.generator = CompactGenerator(
                config.is_differential,
                config.widths,
                embedding_dim,
                config.dropout,
                uses_appearance_model=config.encoder == FACE_ENCODER,
            )
        else:
            from demorphctl.training.paper_networks import PaperGenerator  # diffusers takes seconds to import.

            self.generator = PaperGenerator(config, embedding_dim)

    def forward(self, images: Tensor, face_features: Tensor | None = None) -> Tensor:
        """Return the generated faces, concatenated along the channel axis.

        `face_features` is the face encoder's output. That encoder is frozen and needs landmarks, so it runs outside.
        """
        embedding = self.conditioning(images) if self.conditioning else face_features
        faces: Tensor = self.generator(images, embedding)
        return faces


class Discriminator(nn.Module):
    """A PatchGAN on three images: the morph and both faces, or the morph, the reference and the hidden face."""

    def __init__(self, config: TrainingConfig) -> None:
        super().__init__()
        self._image_size = config.discriminator_size
        self._input_channel_count = 6 if config.is_differential else 3
        is_published = config.discriminator == "published"
        channel_counts = [9, *(config.discriminator_width * 2**block_index for block_index in range(4))]
        layers: list[nn.Module] = []
        for block_index, (in_channels, out_channels) in enumerate(pairwise(channel_counts)):
            layers.append(nn.Conv2d(in_channels, out_channels, 4, 2, 1))
            layers.append(nn.Identity() if is_published and block_index == 0 else nn.InstanceNorm2d(out_channels))
            layers.append(nn.LeakyReLU(0.2))
        if is_published:  # pix2pix's head, padded on the left and top so that its even kernel keeps the size.
            layers.append(nn.ZeroPad2d((1, 0, 1, 0)))
            layers.append(nn.Conv2d(channel_counts[-1], 1, 4, 1, 1, bias=False))
        else:
            layers.append(nn.Conv2d(channel_counts[-1], 1, 3, 1, 1))
        self.layers = nn.Sequential(*layers)
        if is_published:
            self.normalise = PixelNormalizer(IMAGENET_MEAN, IMAGENET_STD, image_count=3)
        else:
            self.normalise = PixelNormalizer((0.5, 0.5, 0.5), (0.5, 0.5, 0.5), image_count=3)

    def forward(self, images: Tensor, faces: Tensor) -> Tensor:
        """Return one logit for each patch, given the generator's input `images` and real or generated `faces`."""
        parts = (images[:, : self._input_channel_count], faces)
        triplet = torch.cat([resize_maps(part, self._image_size) for part in parts], dim=1)
        logits: Tensor = self.layers(self.normalise(triplet).contiguous(memory_format=torch.channels_last))
        return logits.float()


def _build_conditioning_encoder(
    config: TrainingConfig, encoder_directory: Path, pretrained: bool
) -> ConditioningEncoder | None:
    if config.encoder in (NO_ENCODER, FACE_ENCODER):
        return None
    if config.encoder == LEARNED_ENCODER:
        learned_encoder = LearnedEncoder()
        return ConditioningEncoder(learned_encoder, learned_encoder.embedding_dim, config.is_differential)
    from demorphctl.training.paper_networks import FrozenEncoder  # transformers takes seconds to import.

    frozen_encoder = FrozenEncoder(config, encoder_directory, pretrained)
    if pretrained:
        frozen_encoder.save_config(encoder_directory)
    return ConditioningEncoder(frozen_encoder, frozen_encoder.embedding_dim, config.is_differential)
