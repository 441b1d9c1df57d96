"""Operations on batches of images.

Images are float tensors (batch, 3, size, size) in 0..1 that cover one aligned crop at any size. Landmarks are
(batch, 80, 2), in pixels of the 256 px aligned crop: the mesh's control points, then the nose tip.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

CROP_SIZE = 256
LANDMARK_COUNT = 80
OVAL = slice(0, 18)
LEFT_EYE = slice(18, 26)
RIGHT_EYE = slice(26, 34)
BROWS = slice(34, 46)
NOSE = slice(46, 57)
LIPS = slice(57, 75)
NOSE_TIP = 79
_ANCHOR_INDICES = {"eye_corners_and_nose": (26, 30, 18, 22, 50), "outer_eyes_and_nose": (18, 26, 50)}


def sample_uniform(batch: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Return one value in `low`..`high` for each row of `batch`, shaped to broadcast against it."""
    shape = (len(batch),) + (1,) * (batch.ndim - 1)
    return torch.rand(shape, device=batch.device) * (high - low) + low


def sample_bernoulli(batch: Tensor, probability: float) -> Tensor:
    """Return 1 with `probability` and otherwise 0 for each row of `batch`, shaped to broadcast against it."""
    return (sample_uniform(batch) < probability).float()


def resize_images(images: Tensor, size: int) -> Tensor:
    return F.interpolate(images, size=(size, size), mode="bilinear")


def blur_images(images: Tensor, factor: int) -> Tensor:
    """Reduce the resolution by `factor`, and enlarge to the original size."""
    return resize_images(F.avg_pool2d(images, factor), images.shape[-1])


def smooth_images(images: Tensor) -> Tensor:
    """Apply a 3x3 binomial filter."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = padded[:, :, :-2] + 2 * padded[:, :, 1:-1] + padded[:, :, 2:]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16


def compute_luma(images: Tensor) -> Tensor:
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def make_identity_grid(size: int, device: torch.device) -> Tensor:
    """Return the pixel centers (size, size, 2) in the coordinates of `grid_sample`."""
    centers = (torch.arange(size, device=device) + 0.5) * (2 / size) - 1
    return torch.stack(torch.meshgrid(centers, centers, indexing="xy"), dim=-1)


def apply_flow(images: Tensor, flow: Tensor) -> Tensor:
    """Resample `images` by a backward `flow` (batch, 2, any, any) in pixels of the aligned crop."""
    size = images.shape[-1]
    offsets = resize_images(flow * (2 / CROP_SIZE), size).permute(0, 2, 3, 1)
    grid = make_identity_grid(size, images.device) + offsets
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def get_anchors(landmarks: Tensor, anchor_set: str = "five_points") -> Tensor:
    """Return the points of `anchor_set`, a name that a model manifest's `alignment.landmarks` may have."""
    if anchor_set == "five_points":
        points = [landmarks[:, LEFT_EYE].mean(1), landmarks[:, RIGHT_EYE].mean(1)]
        points += [landmarks[:, index] for index in (NOSE_TIP, 57, 63)]
    else:
        points = [landmarks[:, index] for index in _ANCHOR_INDICES[anchor_set]]
    return torch.stack(points, dim=1)


def crop_aligned(images: Tensor, anchors: Tensor, template: Tensor, size: int, jitter: float = 0.0) -> Tensor:
    """Cut the `size` px crop whose `template` points best fit `anchors` under a similarity transform.

    `jitter` is the standard deviation of the noise added to `anchors`.
    """
    if images.shape[-1] > 1.8 * size:  # Bilinear sampling at half scale would alias.
        images = smooth_images(images)
    source = (anchors + jitter * torch.randn_like(anchors) + 0.5) * (2 / CROP_SIZE) - 1
    target = (template + 0.5) * (2 / size) - 1
    centered = target - target.mean(0)
    scale = centered.square().sum()
    cosine = (source * centered).sum((1, 2))[:, None, None] / scale
    sine = (source[..., 1] * centered[:, 0] - source[..., 0] * centered[:, 1]).sum(1)[:, None, None] / scale
    x, y = (make_identity_grid(size, images.device) - target.mean(0)).unbind(2)
    grid = torch.stack([cosine * x - sine * y, sine * x + cosine * y], dim=3) + source.mean(1)[:, None, None]
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
