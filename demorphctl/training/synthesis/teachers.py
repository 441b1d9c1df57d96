"""The frozen matchers that label training faces and supply the identity loss."""

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from demorph_export.onnx_network import OnnxNetwork, UnsupportedNetworkError
from demorphctl.errors import ModelError
from demorphctl.faces.embedding import load_embedding_model
from demorphctl.models.manifest import MatcherManifest, Model
from demorphctl.models.runtime import Runtime
from demorphctl.training.synthesis.imaging import crop_aligned, get_anchors
from demorphctl.training.synthesis.morphing import FaceBatch

CHANNEL_COUNT = 2
CHANNEL_WIDTH = 128
EMBEDDING_WIDTH = CHANNEL_COUNT * CHANNEL_WIDTH
"""A label has one channel for each teacher."""
_RESERVED_MATCHER_NAME = "edgeface"
"""This matcher judges the trained networks, which it could not do fairly after teaching them."""


class Teacher(nn.Module):
    """The frozen matcher `model`, with the alignment and normalization of its manifest."""

    template: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        manifest = model.get_manifest(MatcherManifest)
        alignment = manifest.alignment
        try:
            if _RESERVED_MATCHER_NAME in " ".join([manifest.name, manifest.source, *manifest.files]).lower():
                raise UnsupportedNetworkError("it is reserved for judging the trained networks")
            self.network = OnnxNetwork(read_matcher_graph(model))
            geometry = (manifest.input.layout, manifest.input.channels, alignment.fit, alignment.stretch)
            if geometry != ("nchw", "rgb", "similarity", 1):
                raise UnsupportedNetworkError("its input is not RGB planes aligned by a similarity transform")
            width = load_embedding_model(model, Runtime()).validate_model()
            if width != CHANNEL_WIDTH:
                raise UnsupportedNetworkError(f"its embedding has {width} numbers, not {CHANNEL_WIDTH}")
        except UnsupportedNetworkError as error:
            raise ModelError(f"{manifest.name} cannot be a teacher, as {error}: use mobilefacenet.") from error
        self.size = manifest.input.size
        self.anchor_set = alignment.landmarks
        self.register_buffer("template", torch.tensor(alignment.template))
        self.register_buffer("mean", torch.tensor(manifest.input.mean)[:, None, None] / 255)
        self.register_buffer("std", torch.tensor(manifest.input.deviation)[:, None, None] / 255)

    def forward(self, faces: FaceBatch, jitter: float, is_mirrored: Tensor) -> Tensor:
        crops = crop_aligned(
            faces.images, get_anchors(faces.landmarks, self.anchor_set), self.template, self.size, jitter
        )
        crops = (torch.where(is_mirrored, crops.flip(3), crops) - self.mean) / self.std
        embeddings: Tensor = self.network(crops.bfloat16() if crops.is_cuda else crops)
        return F.normalize(embeddings.flatten(1).float(), dim=1)


class Teachers(nn.ModuleList):
    def forward(self, faces: FaceBatch, jitter: float, is_mirrored: Tensor) -> Tensor:
        """Return unit embeddings (batch, 2, 128). `is_mirrored` is boolean, and broadcasts against the images."""
        return torch.stack([teacher(faces, jitter, is_mirrored) for teacher in self], dim=1)


def read_matcher_graph(model: Model) -> onnx.GraphProto:
    """Return the full-precision network of the matcher `model`, or an empty graph if that is not in ONNX."""
    filenames = [name for name in model.get_manifest(MatcherManifest).network_hashes if name.endswith(".onnx")]
    return onnx.load(model.get_file_path(filenames[0])).graph if filenames else onnx.GraphProto()


def split_channels(embeddings: Tensor) -> Tensor:
    """View (..., 256) as (..., 2, 128)."""
    return torch.unflatten(embeddings, -1, (CHANNEL_COUNT, CHANNEL_WIDTH))


def normalize_channels(embeddings: Tensor) -> Tensor:
    """Scale each channel of (..., 256) `embeddings` to length 1."""
    return F.normalize(split_channels(embeddings), dim=-1).flatten(-2)


def compute_channel_cosines(first: Tensor, second: Tensor) -> Tensor:
    """Return (batch, 2): the cosine of each channel of two (batch, 256) tensors."""
    return split_channels(normalize_channels(first) * normalize_channels(second)).sum(-1)
