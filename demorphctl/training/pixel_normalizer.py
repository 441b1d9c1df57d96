"""Per-channel normalization of pixels in 0..1."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class PixelNormalizer(nn.Module):
    """Normalizes `image_count` RGB images, concatenated along the channel axis, by `mean` and `std`."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], image_count: int = 1) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("deviation", std)):
            self.register_buffer(name, torch.tensor(values).repeat(image_count)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation

    def invert(self, normalized: Tensor) -> Tensor:
        return normalized * self.deviation + self.mean
