"""An installed matcher as a differentiable PyTorch network, for the identity loss of the compact preset."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from demorph_export.onnx_network import OnnxNetwork, UnsupportedNetworkError
from demorphctl.errors import ModelError
from demorphctl.faces.alignment import estimate_similarity_transform, transform_points
from demorphctl.faces.face import CROP_LANDMARKS, CROP_SIZE
from demorphctl.models.manifest import MatcherManifest, load_model
from demorphctl.training.synthesis.teachers import read_matcher_graph


class IdentityNetwork(nn.Module):
    """The ArcFace-style ONNX matcher in `model_directory`, with its alignment and input normalization."""

    def __init__(self, model_directory: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        model = load_model(model_directory)
        manifest = model.get_manifest(MatcherManifest)
        try:
            self._network = OnnxNetwork(read_matcher_graph(model))
            if manifest.alignment.landmarks != "five_points" or manifest.input.layout != "nchw":
                raise UnsupportedNetworkError("its input is not ArcFace's")
        except UnsupportedNetworkError as error:
            raise ModelError(
                f"{manifest.name} cannot be used as identity_matcher, as {error}: use an ArcFace-style ONNX matcher."
            ) from error
        self._network.to(device, dtype)
        self._dtype = dtype
        self._is_bgr = manifest.input.channels == "bgr"
        self._mean = torch.tensor(manifest.input.mean, device=device)[:, None, None] / 255
        self._std = torch.tensor(manifest.input.deviation, device=device)[:, None, None] / 255
        input_points = np.stack(np.meshgrid(*[np.arange(manifest.input.size)] * 2), axis=-1)
        input_to_crop = estimate_similarity_transform(np.array(manifest.alignment.template), CROP_LANDMARKS)
        crop_points = transform_points(input_points, input_to_crop)
        self._grid = torch.tensor((crop_points + 0.5) * 2 / CROP_SIZE - 1, device=device)

    def forward(self, faces: Tensor) -> Tensor:
        """Map aligned crops [batch, 3 * face_count, size, size] to unit embeddings [batch, face_count, dim]."""
        crops = faces.reshape(-1, 3, *faces.shape[2:])
        inputs = F.grid_sample(crops, self._grid.expand(len(crops), -1, -1, -1), align_corners=False).clamp(0, 1)
        if self._is_bgr:
            inputs = inputs.flip(1)
        embeddings = self._network(((inputs - self._mean) / self._std).to(self._dtype)).float()
        return F.normalize(embeddings.reshape(len(faces), len(crops) // len(faces), -1), dim=2)
