"""One dc-GAN generator for both modes: a UNet conditioned on the morph's pixels and on its embedding.

The down path runs once for a photo. The identities in it are then estimated, and the up path runs once for each. A
face is painted in the morph's own geometry, and then warped by predicted landmark offsets.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from demorphctl.training.synthesis.imaging import CROP_SIZE, LANDMARK_COUNT, apply_flow, blur_images, resize_images
from demorphctl.training.synthesis.morphing import FLOW_SIZE
from demorphctl.training.synthesis.teachers import EMBEDDING_WIDTH, normalize_channels, split_channels

LANDMARK_SCALE = 4.0
"""In pixels of the aligned crop: the typical offset between a morph's landmark and a contributor's."""
FULL_WIDTHS = (24, 64, 112, 160, 192)
"""The channel counts at 128, 64, 32, 16 and 8 px."""
_STYLE_WIDTH = 320
_SEED_CHANNELS = 24
_UP_BLOCK_COUNTS = (1, 2, 2, 1)


class GeneratorInput(NamedTuple):
    morph: Tensor
    reference: Tensor
    """Like `morph`, (batch, 3, 256, 256) in 0..1. It is warped onto the morph's landmarks."""
    embeddings: Tensor
    """(batch, 3, 256): the encoder's embedding of the morph, that of the reference, and the morph's axis."""
    shapes: Tensor
    """(batch, 2, 80, 2): the morph's landmarks less the mean shape, and the reference's less the morph's."""
    has_reference: Tensor
    """(batch, 1), 1 or 0. With 0, everything about the reference is ignored."""


class GeneratedFace(NamedTuple):
    image: Tensor
    painted: Tensor
    """The image before its warp, in the morph's geometry."""
    offsets: Tensor
    """(batch, 80, 2): the face's landmarks less the morph's."""


def _make_conv_unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, is_conditioned: bool = False) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(channels, channels, 3, 1, 1, bias=False), nn.BatchNorm2d(channels))
            for _ in range(2)
        )
        nn.init.constant_(self.second.get_parameter("1.weight"), 0.3)
        self.modulation = nn.Linear(_STYLE_WIDTH, 3 * channels) if is_conditioned else None

    def forward(self, features: Tensor, style: Tensor | None = None) -> Tensor:
        hidden = self.first(features)
        if self.modulation is None:
            change = self.second(F.relu(hidden))
        else:
            scale, shift, gate = self.modulation(style)[..., None, None].chunk(3, dim=1)
            change = self.second(F.relu(hidden * (1 + scale) + shift)) * (1 + gate)
        output: Tensor = features + change
        return output


class StandardGenerator(nn.Module):
    flow_basis: Tensor

    def __init__(
        self, flow_basis: Tensor | None = None, widths: Sequence[int] = FULL_WIDTHS, image_size: int = CROP_SIZE
    ) -> None:
        """`flow_basis` is from `Synthesizer.compute_flow_basis`. Leave it out where a checkpoint will supply it.

        With an `image_size` of 128 every map has half the size. Larger inputs are then reduced, and the faces enlarged.
        """
        super().__init__()
        self.image_size = image_size
        self._seed_size = image_size // 32
        summary_inputs = 48 * (image_size // 64) ** 2
        if flow_basis is None:
            flow_basis = torch.zeros(FLOW_SIZE**2, LANDMARK_COUNT)
        self.register_buffer("flow_basis", flow_basis)
        self.stem = _make_conv_unit(8, widths[0], 4, 2)
        self.position = nn.Parameter(torch.zeros(1, widths[1], 16, 16))
        self.reduce = nn.ModuleList(_make_conv_unit(inputs, outputs, 3, 2) for inputs, outputs in pairwise(widths))
        self.down = nn.ModuleList([nn.Identity(), *(ResidualBlock(width) for width in widths[2:])])
        self.summarize = nn.Sequential(
            _make_conv_unit(widths[-1], 48, 3, 2),
            nn.Flatten(),
            nn.Dropout(0.1),
            nn.Linear(summary_inputs, 256),
            nn.LayerNorm(256),
        )
        context_inputs = 256 + 3 * EMBEDDING_WIDTH + 4 * LANDMARK_COUNT + 8
        self.context = nn.Sequential(nn.Linear(context_inputs, _STYLE_WIDTH), nn.SiLU(), nn.Dropout(0.1))
        self.identity_head = nn.Linear(_STYLE_WIDTH, 6)
        self.style = nn.Sequential(
            nn.Linear(2 * EMBEDDING_WIDTH + _STYLE_WIDTH + 2, 512),
            nn.SiLU(),
            nn.Linear(512, _STYLE_WIDTH),
            nn.LayerNorm(_STYLE_WIDTH),
        )
        self.seed = nn.Linear(_STYLE_WIDTH, _SEED_CHANNELS * self._seed_size**2)
        self.seed_conv = nn.Conv2d(_SEED_CHANNELS, widths[-1], 1)
        self.expand = nn.ModuleList(nn.Conv2d(inputs, outputs, 1) for inputs, outputs in pairwise(widths[::-1]))
        self.up = nn.ModuleList(
            nn.ModuleList(ResidualBlock(width, is_conditioned=True) for _ in range(count))
            for width, count in zip(widths[:0:-1], _UP_BLOCK_COUNTS, strict=True)
        )
        self.refine = _make_conv_unit(widths[0], widths[0])
        self.image_head = nn.Conv2d(widths[0], 8, 3, 1, 1)  # 3 for color, 3 for gains; 8 suits tensor cores
        self.shape_head = nn.Linear(_STYLE_WIDTH, 2 * LANDMARK_COUNT)
        for head in (self.identity_head, self.image_head, self.shape_head):
            nn.init.normal_(head.weight, std=1e-3)
            nn.init.zeros_(head.get_parameter("bias"))

    def encode(self, inputs: GeneratorInput) -> tuple[Tensor, list[Tensor]]:
        """Return the context vector, and the feature maps from 128 px down to 8 px."""
        inputs = self._reduce_inputs(inputs)
        flag = inputs.has_reference[..., None, None]
        difference = (inputs.morph - inputs.reference) * flag
        planes = torch.cat(
            [inputs.morph * 4 - 2, difference * 6, flag.expand(-1, 2, self.image_size, self.image_size)], dim=1
        )
        morph = inputs.embeddings[:, 0]
        reference = inputs.embeddings[:, 1] * inputs.has_reference
        axis = normalize_channels(inputs.embeddings[:, 2])
        products = [morph * morph, reference * reference, morph * reference, axis * reference]
        vectors = [
            torch.cat([morph * 8, reference * 8, axis * 4], dim=1),
            inputs.shapes[:, 0].flatten(1) / (2 * LANDMARK_SCALE),
            inputs.shapes[:, 1].flatten(1) * inputs.has_reference / (2 * LANDMARK_SCALE),
            *(split_channels(product).sum(2) * 6 for product in products),
        ]
        with torch.autocast(planes.device.type, torch.bfloat16, enabled=planes.is_cuda):
            maps = [self.stem(planes.contiguous(memory_format=torch.channels_last))]
            for level, (reduce, block) in enumerate(zip(self.reduce, self.down, strict=True)):
                features = reduce(maps[-1])
                if level == 0:
                    features = features + resize_images(self.position, self.image_size // 4).to(features.dtype)
                maps.append(block(features))
            summary = self.summarize(maps[-1])
        return self.context(torch.cat([summary.float(), *vectors], dim=1)), maps

    def estimate_hidden_identity(self, context: Tensor, embeddings: Tensor) -> Tensor:
        """Return the second person's embedding: a learned mix of the morph's, the reference's and the axis."""
        morph, known, axis = split_channels(normalize_channels(embeddings)).unbind(1)
        scale, shift, axis_weight = self.identity_head(context)[..., None].chunk(3, dim=1)
        known_weight = (morph * known).sum(2, keepdim=True) * (0.85 + scale) + shift
        return normalize_channels((morph - known_weight * known + axis_weight * axis).flatten(1))

    def decode(
        self, inputs: GeneratorInput, context: Tensor, maps: Sequence[Tensor], identity: Tensor, certainty: Tensor
    ) -> GeneratedFace:
        """Draw the face of `identity` (batch, 256).

        `certainty` (batch, 1) is 0 for an estimate from this photo alone, and 1 for the true identity.
        """
        output_size = inputs.morph.shape[-1]
        inputs = self._reduce_inputs(inputs)
        change = identity - normalize_channels(inputs.embeddings[:, 0])
        flags = torch.cat([inputs.has_reference, certainty], dim=1)
        style = self.style(torch.cat([identity * 8, change * 16, context, flags * 3], dim=1))
        with torch.autocast(style.device.type, torch.bfloat16, enabled=style.is_cuda):
            features = maps[4] + self.seed_conv(
                self.seed(style).view(-1, _SEED_CHANNELS, self._seed_size, self._seed_size)
            )
            for blocks, expand, skip in zip(self.up, self.expand, maps[3::-1], strict=True):
                for block in blocks.children():
                    features = block(features, style)
                features = skip + resize_images(expand(features), skip.shape[-1]).to(skip.dtype)
            output = self.image_head(self.refine(features))
        # All is drawn at 128 px, so there is no grid. Finer detail is the morph's own, under a gain that can remove it.
        color, gains = resize_images(output[:, :6].float().contiguous(), self.image_size).chunk(2, dim=1)
        smooth_morph = blur_images(inputs.morph, 2)
        smooth_difference = blur_images(inputs.morph - inputs.reference, 2) * inputs.has_reference[..., None, None]
        painted = inputs.morph + 0.25 * color + gains[:, :1] * (inputs.morph - smooth_morph)
        painted = painted + gains[:, 1:2] * (smooth_morph - blur_images(inputs.morph, 4))
        painted = painted + 0.5 * gains[:, 2:] * smooth_difference
        offsets = self.shape_head(style).view(-1, LANDMARK_COUNT, 2) * LANDMARK_SCALE
        flow = -(self.flow_basis @ offsets).mT.reshape(-1, 2, FLOW_SIZE, FLOW_SIZE)
        if output_size != self.image_size:
            painted = F.interpolate(painted, size=(output_size, output_size), mode="bicubic")
        return GeneratedFace(apply_flow(painted, flow), painted, offsets)

    def forward(self, inputs: GeneratorInput, separation: float | None = None) -> list[Tensor]:
        """Return the hidden face or, given a `separation`, both faces of a morph that has no reference."""
        context, maps = self.encode(inputs)
        if separation is None:
            identities = [self.estimate_hidden_identity(context, inputs.embeddings)]
        else:
            identities = [shift_identity(inputs.embeddings, step) for step in (-separation, separation)]
        certainty = torch.zeros_like(inputs.has_reference)
        return [self.decode(inputs, context, maps, identity, certainty).image for identity in identities]

    def _reduce_inputs(self, inputs: GeneratorInput) -> GeneratorInput:
        factor = inputs.morph.shape[-1] // self.image_size
        if factor == 1:
            return inputs
        return inputs._replace(
            morph=F.avg_pool2d(inputs.morph, factor), reference=F.avg_pool2d(inputs.reference, factor)
        )


def shift_identity(embeddings: Tensor, step: Tensor | float) -> Tensor:
    """Return the morph's unit embedding moved by `step` along its unit axis."""
    return normalize_channels(normalize_channels(embeddings[:, 0]) + step * normalize_channels(embeddings[:, 2]))
