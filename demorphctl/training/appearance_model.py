"""A linear model from a face embedding to changes of shape and shading, for the compact preset.

The face encoder identifies the hidden contributor in a morph far better than a small generator can learn to from
pixels. This model carries that information from the embedding into the image.
"""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from demorphctl.faces.face import CROP_SIZE, AlignedFace
from demorphctl.faces.landmarks import CONTROL_POINTS
from demorphctl.faces.regions import build_region_mask, get_face_outline
from demorphctl.morphs.variation import load_bundled_variation_model
from demorphctl.morphs.warp import Warp

FACE_EMBEDDING_DIM = 128
"""The dimension of the mixture network's embedding."""
BRIGHTNESS_OFFSET = 24 / 255
"""Added to a pixel before it is multiplied by a gain, so that dark brows and pupils can lighten too."""
_MAP_SIZE = 96
_RIDGE_PENALTY = 1.0
"""Relative to the sum of squares of unit embeddings. It shrinks the directions in which few subjects vary."""
# Adam takes steps of equal size for all weights. These scale its steps to log brightness and to pixels.
_SHADING_SCALE = 0.1
_SHAPE_SCALE = 3.0


def sample_grid(maps: Tensor, grid: Tensor) -> Tensor:
    """Apply `grid_sample` with border padding, in the only form for which ONNX Runtime has a fast kernel."""
    limit = 1 - 1 / maps.shape[-1]
    return F.grid_sample(maps, grid.clamp(-limit, limit), padding_mode="zeros", align_corners=False)


class LinearAppearanceModel(nn.Module):
    """Predicts a change of embedding for each output face, and maps it linearly to shading and to a flow field."""

    mean_points: Tensor
    spline: Tensor
    inside: Tensor
    """The mask of the face region."""
    identity: Tensor
    """The sampling grid of the identity transform."""

    def __init__(self, is_differential: bool) -> None:
        super().__init__()
        self.is_differential = is_differential
        face_count = 1 if is_differential else 2
        self.feature_dim = FACE_EMBEDDING_DIM * (3 if is_differential else 1)
        self.change = nn.Linear(self.feature_dim, face_count * FACE_EMBEDDING_DIM)
        # Initially the change points from the morph's embedding to the hidden contributor's, or else is small.
        with torch.no_grad():
            self.change.weight.mul_(0 if is_differential else 0.1)
            self.change.bias.mul_(0 if is_differential else 0.3)
            if is_differential:
                self.change.weight.add_(torch.kron(torch.tensor([[-0.7, 0, 0.7]]), torch.eye(FACE_EMBEDDING_DIM)))
        # Only the left half is modelled: asymmetric shading comes mostly from the lighting, not from the subject.
        self.shading = nn.Parameter(torch.zeros(FACE_EMBEDDING_DIM, _MAP_SIZE * _MAP_SIZE // 2))
        self.shape = nn.Parameter(torch.zeros(FACE_EMBEDDING_DIM, 2 * len(CONTROL_POINTS)))
        mean_landmarks = load_bundled_variation_model().mean_points
        face_mask = build_region_mask(get_face_outline(mean_landmarks, hairline=0.3), margin=-4)
        buffers = {
            "mean_points": mean_landmarks[CONTROL_POINTS],
            "spline": Warp(mean_landmarks).weights,
            "inside": cv2.resize(face_mask, (_MAP_SIZE, _MAP_SIZE)),
            "identity": F.affine_grid(torch.eye(2, 3)[None], [1, 1, _MAP_SIZE, _MAP_SIZE], align_corners=False),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.as_tensor(values, dtype=torch.float32), persistent=False)

    @torch.no_grad()
    def fit(self, faces: Sequence[AlignedFace], embeddings: np.ndarray) -> None:
        """Initialize the weights by ridge regression of the shape and shading of `faces` on their `embeddings`."""
        warp = Warp(load_bundled_variation_model().mean_points)
        greys = (cv2.cvtColor(warp(face), cv2.COLOR_RGB2GRAY) / np.float32(255) for face in faces)
        log_brightness = np.array(
            [
                cv2.resize(np.log(grey + BRIGHTNESS_OFFSET), (_MAP_SIZE, _MAP_SIZE), interpolation=cv2.INTER_AREA)
                for grey in greys
            ]
        )
        halves = (log_brightness + log_brightness[..., ::-1])[..., : _MAP_SIZE // 2].reshape(len(faces), -1) / 2
        points = np.array([face.landmarks[CONTROL_POINTS].ravel() for face in faces])
        centered = embeddings - embeddings.mean(axis=0)
        solution = np.linalg.solve(centered.T @ centered + _RIDGE_PENALTY * np.eye(FACE_EMBEDDING_DIM), centered.T)
        self.shading[:] = torch.tensor(solution @ (halves - halves.mean(axis=0)) / _SHADING_SCALE)
        self.shape[:] = torch.tensor(solution @ (points - points.mean(axis=0)) / _SHAPE_SCALE)

    def extract_identity_features(self, face_features: Tensor) -> Tensor:
        """Return the morph's embedding, followed in differential mode by the reference's and by their residual."""
        morph = face_features[:, :FACE_EMBEDDING_DIM]
        if not self.is_differential:
            return morph
        reference = F.normalize(face_features[:, FACE_EMBEDDING_DIM : 2 * FACE_EMBEDDING_DIM], dim=1)
        residual = F.normalize(morph - (morph * reference).sum(1, keepdim=True) * reference, dim=1)
        return torch.cat([morph, reference, residual], dim=1)

    def forward(self, face_features: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each face's change of log brightness and flow in pixels, both warped to the morph's landmarks."""
        points = face_features[:, -2 * len(CONTROL_POINTS) :].reshape(-1, len(CONTROL_POINTS), 2)
        grid = self.identity + self._compute_flow(self.mean_points - points).permute(0, 2, 3, 1) * (2 / CROP_SIZE)
        appearances = []
        for change in self.change(self.extract_identity_features(face_features)).split(FACE_EMBEDDING_DIM, dim=1):
            half = (_SHADING_SCALE * change @ self.shading).reshape(-1, 1, _MAP_SIZE, _MAP_SIZE // 2)
            flow = self._compute_flow(-(_SHAPE_SCALE * change @ self.shape).reshape(-1, len(CONTROL_POINTS), 2))
            maps = torch.cat([torch.cat([half, half.flip(3)], dim=3) * self.inside, flow], dim=1)
            maps = sample_grid(maps, grid)
            appearances.append((maps[:, :1], maps[:, 1:]))
        return appearances

    def _compute_flow(self, displacements: Tensor) -> Tensor:
        """Interpolate landmark `displacements` [batch, landmark, 2] to a flow field [batch, 2, 96, 96]."""
        size = len(self.spline)
        coarse = (displacements.transpose(1, 2) @ self.spline.flatten(0, 1).T).reshape(-1, 2, size, size)
        return F.interpolate(coarse, size=_MAP_SIZE, mode="bilinear")
