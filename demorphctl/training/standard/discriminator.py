"""A conditional PatchGAN over a morph and one face in the morph's geometry, and its least-squares losses."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from demorphctl.training.synthesis.imaging import blur_images


class PatchDiscriminator(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        widths = (8, width, 2 * width, 4 * width, 6 * width, 8 * width)
        self.convs = nn.ModuleList(nn.Conv2d(inputs, outputs, 4, 2, 1) for inputs, outputs in pairwise(widths))
        self.fine_head = nn.Conv2d(widths[3], 8, 3, 1, 1)
        self.coarse_head = nn.Conv2d(widths[5], 8, 3, 1, 1)
        for conv in self.convs:
            nn.init.kaiming_normal_(conv.get_parameter("weight"), 0.2)
            nn.init.zeros_(conv.get_parameter("bias"))

    def forward(self, morph: Tensor, face: Tensor, mask: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the scores at two scales, and the feature maps. Only what lies under `mask` counts."""
        detail = (face - blur_images(face, 2)).mean(1, keepdim=True) * 12
        features = torch.cat([morph * 4 - 2, face * 4 - 2, detail, torch.ones_like(mask)], dim=1) * mask
        maps = []
        with torch.autocast(morph.device.type, torch.bfloat16, enabled=morph.is_cuda):
            features = features.contiguous(memory_format=torch.channels_last)
            for conv in self.convs:
                features = F.leaky_relu(conv(features), 0.2)
                maps.append(features)
            scores = [self.fine_head(maps[2]), self.coarse_head(maps[4])]
        return [score.float().mean(1) for score in scores], maps[1:4]

    def compute_own_loss(self, morph: Tensor, fake: Tensor, real: Tensor, mask: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the discriminator's loss, and its feature maps of `real`."""
        count = len(morph)
        scores, maps = self(morph.repeat(2, 1, 1, 1), torch.cat([real, fake]), mask.repeat(2, 1, 1, 1))
        losses = [(score[:count] - 1).square().mean() + score[count:].square().mean() for score in scores]
        return torch.stack(losses).mean() / 2, [features[:count].detach() for features in maps]

    def compute_generator_losses(
        self, morph: Tensor, fake: Tensor, mask: Tensor, real_maps: list[Tensor]
    ) -> dict[str, Tensor]:
        scores, maps = self(morph, fake, mask)
        distances = [
            (features.float() - real.float()).abs().mean() / real.float().abs().mean()
            for features, real in zip(maps, real_maps, strict=True)
        ]
        return {
            "adversarial": torch.stack([(score - 1).square().mean() for score in scores]).mean(),
            "feature": torch.stack(distances).mean(),
        }
