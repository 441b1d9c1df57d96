"""The networks of the compact preset. The generator predicts an edit of the morph instead of synthesizing a face.

For each output face, a small UNet predicts a smooth flow field, a residual image, and gains for the morph's detail and
for its difference from the reference. Fine detail therefore comes from the input, at full resolution and low cost.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from demorphctl.faces.face import CROP_SIZE
from demorphctl.training.appearance_model import (
    BRIGHTNESS_OFFSET,
    FACE_EMBEDDING_DIM,
    LinearAppearanceModel,
    sample_grid,
)

CONDITION_DIM = 96
_UNET_SIZE = CROP_SIZE // 4
_HALF_SIZE = CROP_SIZE // 2
_FLOW_SCALE_PIXELS = 8.0
_MAP_CHANNELS = (12, 2, 1, 1, 1, 1)
"""The residual at twice the UNet's size, the flow, and the gains of detail, fine and coarse difference, and shape."""
_APPEARANCE_GAIN_CHANNELS = 2
"""Additional maps with an appearance model: the gain of its shading, and of its flow."""


class LearnedEncoder(nn.Module):
    """A small convolutional encoder that is trained together with the generator."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise((3, 16, 32, 48, 64)):
            layers += [nn.Conv2d(in_channels, out_channels, 3, 2, 1), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 16, CONDITION_DIM))
        self.embedding_dim = CONDITION_DIM

    def forward(self, image: Tensor) -> Tensor:
        return F.layer_norm(self.layers(resize_maps(image, _UNET_SIZE) * 4 - 2), (CONDITION_DIM,))


class _FilmResidualBlock(nn.Module):
    """A residual block whose features are scaled and shifted by the embedding (FiLM)."""

    def __init__(self, channel_count: int, embedding_dim: int, dropout: float) -> None:
        super().__init__()
        self.first = nn.Conv2d(channel_count, channel_count, 3, 1, 1)
        self.second = nn.Conv2d(channel_count, channel_count, 3, 1, 1)
        self.condition = nn.Linear(embedding_dim, 2 * channel_count) if embedding_dim else None
        self.dropout = nn.Dropout(dropout)

    def forward(self, features: Tensor, embedding: Tensor | None) -> Tensor:
        residual = self.first(features)
        if self.condition is not None:
            scale, shift = (0.3 * self.condition(embedding))[..., None, None].chunk(2, dim=1)
            residual = residual * (1 + scale) + shift
        return F.relu(features + self.second(self.dropout(F.relu(residual))))


class CompactGenerator(nn.Module):
    """With `uses_appearance_model`, it is conditioned on the face encoder's features, and ignores `embedding_dim`."""

    identity: Tensor
    """The sampling grid of the identity transform."""

    def __init__(
        self,
        is_differential: bool,
        widths: tuple[int, ...],
        embedding_dim: int,
        dropout: float,
        uses_appearance_model: bool = False,
    ) -> None:
        super().__init__()
        self.is_differential = is_differential
        self._channels_per_face = sum(_MAP_CHANNELS)
        self.sketch = LinearAppearanceModel(is_differential) if uses_appearance_model else None
        if self.sketch:
            self._channels_per_face += _APPEARANCE_GAIN_CHANNELS
            self.summary = nn.Linear(self.sketch.feature_dim, CONDITION_DIM)
            embedding_dim = CONDITION_DIM
        levels = list(pairwise(widths))
        self.stem = nn.Conv2d(8 if is_differential else 3, widths[0], 4, 2, 1)
        # A positional embedding: the crops are aligned, so a position identifies a part of the face.
        self.place = nn.Parameter(torch.zeros(1, widths[0], _UNET_SIZE, _UNET_SIZE))
        self.reduce = nn.ModuleList(nn.Conv2d(outer, inner, 3, 2, 1) for outer, inner in levels)
        self.down = nn.ModuleList(_FilmResidualBlock(inner, embedding_dim, dropout) for _, inner in levels)
        self.up = nn.ModuleList(_FilmResidualBlock(inner, embedding_dim, dropout) for _, inner in levels)
        self.expand = nn.ModuleList(nn.Conv2d(inner, outer, 1) for outer, inner in levels)
        self.mix = nn.Conv2d(widths[0], widths[0], 3, 1, 1)
        self.head = nn.Conv2d(widths[0], self._channels_per_face * (1 if is_differential else 2), 1)
        nn.init.normal_(self.head.weight, std=0.02)
        nn.init.zeros_(self.head.bias)  # type: ignore[arg-type]
        identity = F.affine_grid(torch.eye(2, 3)[None], [1, 1, _UNET_SIZE, _UNET_SIZE], align_corners=True)
        self.register_buffer("identity", identity.permute(0, 3, 1, 2).contiguous(), persistent=False)

    def forward(self, images: Tensor, embedding: Tensor | None = None) -> Tensor:
        """Return the faces at the size of `images`, which is 256 px, or 128 px for faster training."""
        half_images = resize_maps(images, _HALF_SIZE)
        unet_input = half_images[:, :3] * 4 - 2
        if self.is_differential:
            difference = (half_images[:, :3] - half_images[:, 3:6]) * 8
            unet_input = torch.cat([unet_input, difference, half_images[:, 6:] / 4], dim=1)
        condition = embedding
        if self.sketch and embedding is not None:  # Scaled to components of about 1, like a layer norm's output.
            condition = self.summary(self.sketch.extract_identity_features(embedding) * FACE_EMBEDDING_DIM**0.5)
        maps = self._run_unet(unet_input.contiguous(memory_format=torch.channels_last), condition).float().contiguous()
        with torch.autocast(images.device.type, enabled=False):
            maps_by_face = maps.split(self._channels_per_face, dim=1)
            appearances = self.sketch(embedding) if self.sketch else [None] * len(maps_by_face)
            faces = [
                self._apply_maps(images, half_images, face_maps, appearance)
                for face_maps, appearance in zip(maps_by_face, appearances, strict=True)
            ]
            return torch.cat(faces, dim=1)

    @torch.no_grad()
    def scale_residual(self, gain: float) -> None:
        """Multiply the residual by `gain`. Of all predicted maps, it overfits the training subjects the most."""
        for parameter in self.head.parameters():
            parameter.unflatten(0, (-1, self._channels_per_face))[:, : _MAP_CHANNELS[0]] *= gain

    def fold_for_export(self) -> CompactGenerator:
        """Return this generator, which has no constants to fold."""
        return self

    def _run_unet(self, inputs: Tensor, embedding: Tensor | None) -> Tensor:
        features = self.stem(inputs)
        features = F.relu(features + self.place.to(features.dtype))
        skips = []
        for reduce, block in zip(self.reduce, self.down, strict=True):
            skips.append(features)
            features = block(F.relu(reduce(features)), embedding)
        for expand, block in reversed(list(zip(self.expand, self.up, strict=True))):
            skip = skips.pop()
            features = skip + resize_maps(expand(block(features, embedding)), skip.shape[-1])
        maps: Tensor = self.head(F.relu(self.mix(features)))
        return maps

    def _apply_maps(
        self, images: Tensor, half_images: Tensor, maps: Tensor, appearance: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        """Edit the morph into one face, by that face's `maps` and by the shading and flow in `appearance`."""
        size = images.shape[-1]
        residual, flow, detail, fine, coarse, shape = maps[:, : sum(_MAP_CHANNELS)].split(_MAP_CHANNELS, 1)
        detail = resize_maps(detail, _HALF_SIZE)
        low_frequency = 0.25 * F.pixel_shuffle(residual, 2) - detail * _blur_maps(half_images[:, :3], 2)
        texture = images[:, :3] * resize_maps(1 + detail, size)
        flow = _FLOW_SCALE_PIXELS * flow
        if self.is_differential:
            # With all maps at zero this is landmark demorphing, at half the strength if there is an appearance model.
            base_gain = 0.25 if appearance else 0.5
            coarse_gain = resize_maps(coarse - fine - base_gain, _HALF_SIZE)
            low_frequency = low_frequency + coarse_gain * _blur_maps(half_images[:, :3] - half_images[:, 3:6], 16)
            texture = texture + resize_maps(base_gain + fine, size) * (images[:, :3] - images[:, 3:6])
            flow = flow + (base_gain + shape) * resize_maps(half_images[:, 6:], _UNET_SIZE)
        flow = _blur_maps(flow, 4)
        if appearance:
            appearance_shading, appearance_flow = appearance
            shading_gain, flow_gain = (1 + maps[:, sum(_MAP_CHANNELS) :]).split(1, dim=1)
            shading = resize_maps(shading_gain, _HALF_SIZE) * resize_maps(appearance_shading, _HALF_SIZE)
            brightness = half_images[:, :3] + BRIGHTNESS_OFFSET
            low_frequency = low_frequency + brightness * (torch.exp(shading.clamp(-1, 1)) - 1)
            flow = flow + _blur_maps(flow_gain, 4) * resize_maps(appearance_flow, _UNET_SIZE)
        grid = F.interpolate(self.identity + flow * (2 / CROP_SIZE), size=size, mode="bilinear", align_corners=True)
        faces = texture + resize_maps(low_frequency, size)
        return sample_grid(faces, grid.permute(0, 2, 3, 1) * (1 - 1 / size))


def resize_maps(maps: Tensor, size: int) -> Tensor:
    """Resize square `maps` bilinearly. Halving this way equals average pooling, and is several times faster."""
    return maps if maps.shape[-1] == size else F.interpolate(maps, size=size, mode="bilinear")


def _blur_maps(maps: Tensor, factor: int) -> Tensor:
    return resize_maps(F.avg_pool2d(maps, factor), maps.shape[-1])
