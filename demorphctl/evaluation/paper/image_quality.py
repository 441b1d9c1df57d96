"""SSIM, LPIPS and FID from torchmetrics. Nothing is downloaded: a metric whose weights are not cached is skipped."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torchmetrics.functional.image import structural_similarity_index_measure
from torchmetrics.image.fid import FrechetInceptionDistance, NoTrainInceptionV3
from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

from demorph_export.checkpoints import allow_pickled_weights
from demorphctl.files import hash_file

WEIGHT_FILENAMES = {"LPIPS": "alexnet-owt-7be5be79.pth", "FID": "weights-inception-2015-12-05-6726825d.pth"}
WEIGHT_HASHES = {
    "LPIPS": "7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02",
    "FID": "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
}
"""The libraries unpickle these files, which can run code, so no file with another SHA-256 is loaded."""


class QualityMeter:
    """Computes image quality metrics on uint8 RGB images.

    `unavailable_metrics` maps the name of each metric that cannot be computed to the reason.
    """

    def __init__(self) -> None:
        torch.set_num_threads(1)  # The caller measures several morphs in parallel.
        cache_directory = Path(torch.hub.get_dir()) / "checkpoints"
        weight_paths = {metric: cache_directory / filename for metric, filename in WEIGHT_FILENAMES.items()}
        self.unavailable_metrics: dict[str, str] = {}
        for metric, path in weight_paths.items():
            if not path.is_file():
                self.unavailable_metrics[metric] = f"{path} is missing"
            elif hash_file(path) != WEIGHT_HASHES[metric]:
                self.unavailable_metrics[metric] = f"{path} does not have the published SHA-256 {WEIGHT_HASHES[metric]}"
        if not find_spec("torch_fidelity"):
            self.unavailable_metrics.setdefault("FID", "torch-fidelity is not installed")
        if self.supports_metric("LPIPS"):
            with allow_pickled_weights():
                self._lpips = LearnedPerceptualImagePatchSimilarity("alex", normalize=True).net.eval()
        if self.supports_metric("FID"):
            self._inception = NoTrainInceptionV3("inception-v3-compat", ["2048"], str(weight_paths["FID"]))

    def supports_metric(self, name: str) -> bool:
        return name not in self.unavailable_metrics

    @torch.no_grad()
    def compute_ssim(self, first: np.ndarray, second: np.ndarray) -> float:
        ssim = structural_similarity_index_measure(_to_batch(first) / 255, _to_batch(second) / 255, data_range=1.0)
        return float(torch.as_tensor(ssim))

    @torch.no_grad()
    def compute_lpips(self, first: np.ndarray, second: np.ndarray) -> float:
        """Return the LPIPS distance, or NaN if LPIPS is unavailable."""
        if not self.supports_metric("LPIPS"):
            return np.nan
        return float(self._lpips(_to_batch(first) / 255, _to_batch(second) / 255, normalize=True))

    @torch.no_grad()
    def extract_features(self, pixels: np.ndarray) -> np.ndarray:
        """Return the Inception features of `pixels`, or an empty array if FID is unavailable."""
        if not self.supports_metric("FID"):
            return np.empty(0)
        return np.asarray(self._inception(_to_batch(pixels))[0])

    @staticmethod
    def compute_fid(real_features: np.ndarray, generated_features: np.ndarray) -> float:
        """Return the FID of two sets of feature rows, or NaN if either has fewer than two rows."""
        if min(len(real_features), len(generated_features)) < 2 or not real_features.size:
            return np.nan
        metric = FrechetInceptionDistance(_PrecomputedFeatures(real_features.shape[1]))
        metric.update(torch.tensor(real_features), real=True)
        metric.update(torch.tensor(generated_features), real=False)
        return float(metric.compute())


class _PrecomputedFeatures(torch.nn.Identity):
    """A pass-through feature extractor for torchmetrics, so that an image in several groups is embedded only once."""

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.num_features = feature_dim


def _to_batch(pixels: np.ndarray) -> torch.Tensor:
    """Convert an HWC image to an NCHW tensor with a batch size of 1."""
    return torch.tensor(pixels).permute(2, 0, 1)[None]
