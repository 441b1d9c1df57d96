"""The mixture encoder: MobileFaceNet, deepened with dense residual blocks that start as the identity."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from demorph_export.onnx_network import apply_convolution
from demorphctl.faces.landmarks import ARCFACE_TEMPLATE
from demorphctl.training.config import IMAGENET_MEAN, IMAGENET_STD
from demorphctl.training.synthesis.imaging import crop_aligned, get_anchors
from demorphctl.training.synthesis.morphing import FaceBatch
from demorphctl.training.synthesis.teachers import EMBEDDING_WIDTH

INPUT_SIZE = 112
BRANCH_WIDTH = 512
_LOGIT_SCALE = 5
_BLOCKS = [
    (64, 64, 2, 2), *[(64, 64, 1, 2)] * 4,
    (64, 128, 2, 4), *[(128, 128, 1, 2)] * 6,
    (128, 128, 2, 4), *[(128, 128, 1, 2)] * 2,
]  # fmt: skip
"""MobileFaceNet's inverted residual blocks: input channels, output channels, stride and expansion."""
_ADAPTER_WIDTHS = {1: 96, 4: 96, 5: 192, 7: 192, 9: 192, 11: 192, 12: 320, 13: 320, 14: 320}
"""By the index of the block that each adapter follows."""
MAX_ADAPTER_WIDTH = max(_ADAPTER_WIDTHS.values())
_FROZEN_UNIT_COUNT = 6
"""The layers at 56 px are a third of the cost, and hold little but edges."""


class EncoderOutput(NamedTuple):
    embedding: Tensor
    """(batch, 256): the expected mixture of the contributors' labels. It is shorter where less can be told."""
    axis: Tensor
    """(batch, 256): the direction from the first contributor to the second, who is the hidden one in a splice."""
    morph_logit: Tensor
    alpha: Tensor
    """The smaller contributor's fraction."""


class ConvUnit(nn.Sequential):
    """A convolution, batch normalization and an activation."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        groups: int = 1,
        activation: type[nn.Module] = nn.ReLU6,
    ) -> None:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, 1 if kernel == 3 else 0, groups=groups, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(outputs), activation())
        self.has_frozen_statistics = False
        """If set, the running statistics are folded into the convolution, also in training mode."""

    @property
    def convolution(self) -> nn.Conv2d:
        return cast(nn.Conv2d, self[0])

    @property
    def norm(self) -> nn.BatchNorm2d:
        return cast(nn.BatchNorm2d, self[1])

    def fold_norm(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of one convolution that equals the first two layers in evaluation mode."""
        norm = self.norm
        scale = norm.weight * (cast(Tensor, norm.running_var) + norm.eps).rsqrt()
        return self.convolution.weight * scale[:, None, None, None], norm.bias - cast(Tensor, norm.running_mean) * scale

    def forward(self, features: Tensor) -> Tensor:
        convolution = self.convolution
        if self.has_frozen_statistics:
            pads = cast(tuple[int, ...], convolution.padding) * 2
            features = apply_convolution(
                features, *self.fold_norm(), strides=convolution.stride, pads=pads, group=convolution.groups
            )
        else:
            features = self.norm(convolution(features))
        output: Tensor = self[2](features)
        return output


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        width = inputs * expansion
        self.units = nn.Sequential(
            ConvUnit(inputs, width, 1),
            ConvUnit(width, width, 3, stride, width),
            ConvUnit(width, outputs, 1, activation=nn.Identity),
        )
        self.is_residual = stride == 1

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = self.units(features)
        return features + output if self.is_residual else output


class Adapter(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.expand = ConvUnit(channels, width, 3, activation=nn.ReLU)
        self.project = ConvUnit(width, channels, 3, activation=nn.Identity)
        nn.init.zeros_(self.project.get_parameter("1.weight"))

    def forward(self, features: Tensor) -> Tensor:
        change: Tensor = self.project(self.expand(features))
        return features + change


class MixtureEncoder(nn.Module):
    """Maps ArcFace crops (batch, 3, 112, 112) in 0..1 to an `EncoderOutput`.

    `adapter_scale` multiplies the adapters' widths; with 0 there are none.
    """

    mean: Tensor
    std: Tensor
    template: Tensor

    def __init__(self, adapter_scale: float = 1.0) -> None:
        super().__init__()
        self.adapter_scale = adapter_scale
        layers: list[nn.Module] = [
            ConvUnit(3, 64, 3, 2),
            ConvUnit(64, 64, 3, 1, 64, nn.ReLU),
            ConvUnit(64, 64, 1, activation=nn.ReLU),
        ]
        for index, block in enumerate(_BLOCKS):
            layers.append(InvertedResidual(*block))
            if adapter_scale and index in _ADAPTER_WIDTHS:
                layers.append(Adapter(block[1], round(_ADAPTER_WIDTHS[index] * adapter_scale)))
        self.trunk = nn.Sequential(*layers)
        self.pretrained_branch = _make_branch()
        self.added_branch = _make_branch()
        self.embedding_head = nn.Linear(2 * BRANCH_WIDTH, EMBEDDING_WIDTH)
        self.analysis = nn.Sequential(nn.Linear(2 * BRANCH_WIDTH, BRANCH_WIDTH), nn.SiLU())
        self.axis_projection = nn.Linear(BRANCH_WIDTH, EMBEDDING_WIDTH, bias=False)
        self.morph_head = nn.Linear(BRANCH_WIDTH, 2)
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD)[:, None, None], persistent=False)
        self.register_buffer("template", torch.tensor(ARCFACE_TEMPLATE), persistent=False)

    def forward(self, crops: Tensor) -> EncoderOutput:
        features = self.extract_features(crops)
        analysis = self.analysis(features)
        logit, alpha = self.morph_head(analysis).unbind(1)
        return EncoderOutput(self.embedding_head(features), self.axis_projection(analysis), logit * _LOGIT_SCALE, alpha)

    def crop_faces(self, faces: FaceBatch, jitter: float = 0.0) -> Tensor:
        return crop_aligned(faces.images, get_anchors(faces.landmarks), self.template, INPUT_SIZE, jitter)

    def extract_features(self, crops: Tensor) -> Tensor:
        planes = ((crops - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        with torch.autocast(crops.device.type, torch.bfloat16, enabled=crops.is_cuda):
            maps = self.trunk(planes)
            return torch.cat([self.pretrained_branch(maps), self.added_branch(maps)], dim=1).flatten(1).float()

    def list_units(self, include_adapters: bool = True) -> list[ConvUnit]:
        """Return the convolutional units in the order in which they run."""
        layers = [layer for layer in self.trunk if include_adapters or not isinstance(layer, Adapter)]
        layers += [self.pretrained_branch, self.added_branch]
        return [unit for layer in layers for unit in layer.modules() if isinstance(unit, ConvUnit)]

    def freeze_layers(self) -> None:
        """Freeze the batch statistics, which small batches would spoil, and the layers whose gradients cost most."""
        for unit in self.list_units():
            unit.has_frozen_statistics = True
        for index, unit in enumerate(self.list_units(include_adapters=False)):
            # With fixed statistics, a step on the scale of a nearly constant channel would be magnified.
            unit.norm.weight.requires_grad_(False)
            is_depthwise_3x3 = unit.convolution.groups > 1 and unit.convolution.kernel_size == (3, 3)
            if index < _FROZEN_UNIT_COUNT or is_depthwise_3x3:
                unit.requires_grad_(False)


def _make_branch() -> nn.Sequential:
    return nn.Sequential(
        ConvUnit(128, BRANCH_WIDTH, 1),
        ConvUnit(BRANCH_WIDTH, BRANCH_WIDTH, 7, 1, BRANCH_WIDTH, nn.Identity),
    )
