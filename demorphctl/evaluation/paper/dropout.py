"""A demorpher that runs a training run's best weights in PyTorch with dropout enabled, as the paper does."""

import threading
import zlib
from pathlib import Path

import numpy as np
import torch

from demorphctl.dcgan.demorpher import build_network_inputs
from demorphctl.errors import InputError
from demorphctl.faces.face import AlignedFace
from demorphctl.faces.mtcnn import Mtcnn
from demorphctl.files import hash_file
from demorphctl.models.devices import CPU
from demorphctl.models.runtime import Runtime
from demorphctl.training.networks import DcGan
from demorphctl.training.run_directory import TrainingRun


class DropoutDemorpher:
    """Implements `Reconstructor` for the training run in `run_directory`."""

    _rng_lock = threading.Lock()  # Dropout draws from torch's global random number generator.

    def __init__(self, run_directory: Path, runtime: Runtime, seed: int) -> None:
        run = TrainingRun(run_directory)
        run.require_best_weights()
        config = run.read_config()
        if not config.dropout:
            raise InputError(f"{run_directory} was trained without dropout: export it, and omit --dropout.")
        self.modes = (config.mode,)
        self.sha256 = hash_file(run.best_weights_path)
        self.framing = config.build_framing(Mtcnn(runtime))
        self._seed = seed
        self._face_encoder = config.load_face_encoder(runtime)
        self._device = "cuda" if runtime.provider != CPU and torch.cuda.is_available() else "cpu"
        self._network = DcGan(config, run_directory, pretrained=False).eval()
        run.load_best_weights(self._network)
        self._network.to(self._device)
        for layer in self._network.generator.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.train()

    def reconstruct(self, morph: AlignedFace, reference: AlignedFace | None = None) -> list[np.ndarray]:
        """Return the reconstructed crops. Dropout is seeded by `morph`, so the order of calls does not matter."""
        inputs = build_network_inputs(self.framing, self._face_encoder, morph, reference)
        with self._rng_lock, torch.no_grad():
            torch.manual_seed(zlib.crc32(morph.pixels.tobytes(), self._seed))
            outputs = self._network(*(torch.tensor(array[None], device=self._device) for array in inputs))
        return self.framing.to_aligned_crops(outputs.cpu().numpy(), morph)
