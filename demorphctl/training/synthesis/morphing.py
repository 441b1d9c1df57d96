"""Landmark warps, morphs and composites."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from demorphctl.training.synthesis.imaging import (
    BROWS,
    CROP_SIZE,
    LANDMARK_COUNT,
    LEFT_EYE,
    LIPS,
    NOSE,
    NOSE_TIP,
    OVAL,
    apply_flow,
    make_identity_grid,
    resize_images,
    sample_bernoulli,
    sample_uniform,
    smooth_images,
)

FLOW_SIZE = 32
REGION_OVAL, REGION_INNER, REGION_EYES, REGION_NOSE, REGION_MOUTH = range(5)
_MASK_SIZE = 64
_FOREHEAD = [0, 1, 2, 16, 17]
_EYES_AND_BROWS = slice(LEFT_EYE.start, BROWS.stop)
_FRAME = [(x, y) for x in (-24, 128, 280) for y in (-24, 128, 280) if (x, y) != (128, 128)]
_SPLICE_PROBABILITY = 0.67


class FaceBatch(NamedTuple):
    images: Tensor
    landmarks: Tensor


class MorphBatch(NamedTuple):
    images: Tensor
    landmarks: Tensor
    distances: Tensor
    """(batch, 5, 64, 64): the signed distance to each region's edge, positive inside."""
    first_warped: Tensor
    second_warped: Tensor
    """Both contributors, in the morph's geometry."""
    is_spliced: Tensor
    """(batch,): 1 where only the inner face is blended, inside the first contributor's head."""


class Synthesizer:
    """Warps, morphs and composites faces. It holds only constants that follow from the mean shape."""

    def __init__(self, mean_landmarks: np.ndarray, device: torch.device) -> None:
        self.mean_landmarks = torch.tensor(mean_landmarks, dtype=torch.float32, device=device)
        self._frame = torch.tensor(_FRAME, dtype=torch.float32, device=device)
        self._flow_points = (make_identity_grid(FLOW_SIZE, device).reshape(-1, 2) + 1) / 2
        mirrored = mean_landmarks * (-1, 1) + (CROP_SIZE - 1, 0)
        self._mirror_order = torch.tensor(((mirrored[:, None] - mean_landmarks) ** 2).sum(2).argmin(1), device=device)
        lower_oval = mean_landmarks[OVAL][4:15]
        inner_face = np.vstack([lower_oval, mean_landmarks[BROWS] - (0, 4)])
        regions = [mean_landmarks[OVAL], inner_face, *(mean_landmarks[part] for part in (_EYES_AND_BROWS, NOSE, LIPS))]
        self._distances = torch.tensor(
            np.array([_compute_signed_distance(points) for points in regions]), device=device
        )
        self._is_forehead = torch.zeros(LANDMARK_COUNT, 1, device=device)
        self._is_forehead[_FOREHEAD] = 1

    def compute_flows(self, target: Tensor, sources: Sequence[Tensor], is_linear: Tensor | None = None) -> list[Tensor]:
        """Return, for each of `sources`, the backward flow that moves its landmarks onto `target`.

        The kernel is a thin-plate spline or, where `is_linear` is 1, the distance, which resembles a Delaunay warp.
        """
        knots = (torch.cat([target, self._frame.expand(len(target), -1, -1)], dim=1) + 0.5) / CROP_SIZE

        def compute_basis(points: Tensor) -> Tensor:
            squared = (points[..., :1] - knots[:, None, :, 0]).square()
            squared = squared + (points[..., 1:] - knots[:, None, :, 1]).square()
            kernel = squared * (squared + 1e-12).log()
            if is_linear is not None:
                kernel = torch.lerp(kernel, -0.1 * squared.sqrt(), is_linear)
            return torch.cat([kernel, torch.ones_like(points[..., :1]), points], dim=2)

        knot_count = knots.shape[1]
        upper = compute_basis(knots).double() + 3e-4 * torch.eye(knot_count, knot_count + 3, device=knots.device)
        system = torch.cat([upper, F.pad(upper[..., knot_count:].mT, (0, 3))], dim=1)
        offsets = F.pad(torch.cat([source - target for source in sources], dim=2), (0, 0, 0, len(_FRAME) + 3))
        coefficients = torch.linalg.solve_ex(system, offsets.double())[0].float()
        flows = compute_basis(self._flow_points.expand(len(target), -1, -1)) @ coefficients
        return list(flows.mT.reshape(len(target), -1, FLOW_SIZE, FLOW_SIZE).contiguous().split(2, dim=1))

    def compute_flows_and_distances(
        self, target: Tensor, sources: Sequence[Tensor], is_linear: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor]:
        """Return the flows of `compute_flows`, and the regions' signed distances on the face `target`."""
        *flows, mean_flow = self.compute_flows(target, [*sources, self.mean_landmarks.expand_as(target)], is_linear)
        return flows, apply_flow(self._distances.expand(len(target), -1, -1, -1), mean_flow)

    def compute_flow_basis(self) -> Tensor:
        """Return (32 * 32, 80): the spline that spreads each landmark's offset over the crop, at the mean shape."""
        mean = self.mean_landmarks.expand(LANDMARK_COUNT, -1, -1)
        impulses = torch.eye(LANDMARK_COUNT, device=mean.device)[..., None]
        return self.compute_flows(mean, [mean + impulses])[0][:, 0].flatten(1).T.contiguous()

    def mirror_faces(self, faces: FaceBatch, probability: float) -> FaceBatch:
        is_mirrored = sample_uniform(faces.landmarks) < probability
        reordered = faces.landmarks[:, self._mirror_order]
        landmarks = torch.stack([CROP_SIZE - 1 - reordered[..., 0], reordered[..., 1]], dim=2)
        return FaceBatch(
            torch.where(is_mirrored[..., None], faces.images.flip(3), faces.images),
            torch.where(is_mirrored, landmarks, faces.landmarks),
        )

    def mask_outer_face(self, faces: FaceBatch) -> Tensor:
        """Return the images with all but the inner face painted in its mean color."""
        _, distances = self.compute_flows_and_distances(faces.landmarks, [])
        mask = resize_images(torch.sigmoid((distances[:, REGION_INNER, None] - 6) / 2.5), faces.images.shape[-1])
        color = (faces.images * mask).sum((2, 3), keepdim=True) / mask.sum((2, 3), keepdim=True)
        return torch.lerp(color, faces.images, mask)

    def morph_faces(self, first: FaceBatch, second: FaceBatch, alpha: Tensor) -> MorphBatch:
        """Morph each pair with the fraction `alpha` (batch,) of `second`. Two in three are spliced into `first`."""
        alpha = alpha[:, None, None]
        skew = sample_bernoulli(alpha, 0.2) * sample_uniform(alpha, -0.15, 0.15) * (alpha > 0)
        landmarks = torch.lerp(first.landmarks, second.landmarks, alpha + skew)
        ignores_forehead = sample_bernoulli(alpha, 0.5) * self._is_forehead  # as tools with 68 landmarks do
        landmark_error = sample_uniform(alpha, 0, 1.7)
        sources = [
            torch.lerp(face.landmarks + landmark_error * torch.randn_like(landmarks), landmarks, ignores_forehead)
            for face in (first, second)
        ]
        flows, distances = self.compute_flows_and_distances(landmarks, sources, sample_bernoulli(alpha, 0.4))
        first_warped = apply_flow(first.images, flows[0])
        second_warped = apply_flow(second.images, flows[1])
        blended = torch.lerp(first_warped, second_warped, (alpha - skew)[..., None])
        hairline = sample_uniform(blended, -0.5, 2.0).clamp(0, 1)
        distance = torch.lerp(distances[:, REGION_OVAL, None], distances[:, REGION_INNER, None], hairline)
        mask = torch.sigmoid((distance - sample_uniform(blended, -2, 9)) / sample_uniform(blended, 1.2, 4))
        spliced = paste_region(first_warped, blended, mask, sample_bernoulli(blended, 0.3))
        is_spliced = sample_bernoulli(blended, _SPLICE_PROBABILITY)
        images = torch.lerp(blended, spliced, is_spliced)
        return MorphBatch(images, landmarks, distances, first_warped, second_warped, is_spliced.flatten())

    def compose_faces(self, donors: Sequence[FaceBatch]) -> FaceBatch:
        """Make people who do not exist from five `donors`: of the head, the eyes, the nose, the mouth and the shape.

        A part keeps the head's own texture three times in ten, so that some composites have few seams.
        """
        head, eyes, nose, mouth, shape = (donor.landmarks for donor in donors)
        target = head.clone()
        target[:, OVAL] = torch.lerp(head[:, OVAL], shape[:, OVAL], sample_uniform(head))
        for part, landmarks in ((_EYES_AND_BROWS, eyes), (NOSE, nose), (LIPS, mouth), (slice(NOSE_TIP, None), nose)):
            target[:, part] = landmarks[:, part]
        flows, distances = self.compute_flows_and_distances(target, [head, eyes, nose, mouth])
        images = apply_flow(donors[0].images, flows[0])
        inside = torch.sigmoid((distances[:, REGION_OVAL, None] - 7) / 2.5)
        for region, margin, index in ((REGION_EYES, 9, 1), (REGION_MOUTH, 15, 3), (REGION_NOSE, 7, 2)):
            mask = torch.sigmoid((distances[:, region, None] + margin) / 3) * inside
            patch = apply_flow(donors[index].images, flows[index])
            pasted = paste_region(images, patch, mask, torch.ones_like(mask[..., :1, :1]))
            images = torch.lerp(images, pasted, sample_bernoulli(images, 0.7))
        return FaceBatch(images.clamp(0, 1), target)


def paste_region(base: Tensor, patch: Tensor, mask: Tensor, is_local: Tensor) -> Tensor:
    """Blend `patch` into `base` under `mask`, matching its mean color or, where `is_local` is 1, its shading."""
    size = base.shape[-1]
    mask = resize_images(mask, size)
    base_sums, patch_sums = (F.avg_pool2d(F.avg_pool2d(image * mask, 4), size // 32) + 1e-4 for image in (base, patch))
    global_gain = base_sums.sum((2, 3), keepdim=True) / patch_sums.sum((2, 3), keepdim=True)
    local_gain = smooth_images(smooth_images(base_sums)) / smooth_images(smooth_images(patch_sums))
    gain = torch.lerp(global_gain.expand_as(local_gain), local_gain, is_local).clamp(0.4, 2.5)
    return torch.lerp(base, patch * resize_images(gain, size), mask)


def _compute_signed_distance(points: np.ndarray) -> np.ndarray:
    """Return the distance in crop pixels to the convex hull of `points`, positive inside, at the masks' size."""
    hull = cv2.convexHull(points.round().astype(np.int32))
    mask = cv2.fillConvexPoly(np.zeros((CROP_SIZE, CROP_SIZE), np.uint8), hull, 1)
    inside, outside = (cv2.distanceTransform(region, cv2.DIST_L2, 5) for region in (mask, 1 - mask))
    return cv2.resize(inside - outside, (_MASK_SIZE, _MASK_SIZE), interpolation=cv2.INTER_AREA)
