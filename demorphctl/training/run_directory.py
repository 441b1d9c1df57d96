"""The directory of a training run: its config, its last checkpoint with the loss history, and its best weights."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors
import safetensors.torch
import torch

from demorphctl.errors import InputError
from demorphctl.files import open_atomic, write_atomic
from demorphctl.training.config import AnyConfig, TrainingConfig
from demorphctl.training.optimization import Stateful
from demorphctl.training.pool_config import POOL_CONFIG_TYPES, PoolConfig

if TYPE_CHECKING:
    from accelerate import Accelerator

LossHistory = list[dict[str, float]]
"""One row for each checkpoint, with `step`, `seconds` and the mean of each loss term."""

SETTINGS_MUTABLE_ON_RESUME = {"epochs", "steps", "checkpoint_every", "loader_processes", "residual_gain"}
POOL_SETTINGS_MUTABLE_ON_RESUME = {"steps", "checkpoint_every", "validate_every", "learning_rate", "device", "compile"}
LEGACY_SETTINGS = {"discriminator": "normalised", "pixel_scale": "unit"}
"""Release 0.1.0 always used these values, and its config.json omits them."""


@dataclass(frozen=True)
class TrainingRun:
    """Reads and writes the files in a run's `directory`."""

    directory: Path

    @property
    def best_weights_path(self) -> Path:
        return self.directory / "best.safetensors"

    @property
    def _config_path(self) -> Path:
        return self.directory / "config.json"

    @property
    def encoder_directory(self) -> Path:
        return self.directory / "encoder"

    @property
    def _mean_landmarks_path(self) -> Path:
        return self.directory / "mean_landmarks.npy"

    @property
    def _components_path(self) -> Path:
        return self.directory / "checkpoint-last.pt"

    def read_any_config(self) -> AnyConfig:
        settings = json.loads(self._config_path.read_bytes())
        if settings.get("preset") in POOL_CONFIG_TYPES:
            return POOL_CONFIG_TYPES[settings["preset"]].model_validate(settings)
        return TrainingConfig.model_validate(LEGACY_SETTINGS | settings)

    def read_config(self) -> TrainingConfig:
        """Return the config of a `paper` or `compact` run. Raise `InputError` for another preset."""
        config = self.read_any_config()
        if not isinstance(config, TrainingConfig):
            raise InputError(f"{self.directory} holds a run with preset={config.preset!r}: export it first.")
        return config

    def validate_resumable(self, config: AnyConfig) -> None:
        """Raise `InputError` if the directory has a checkpoint with settings other than `config`."""
        if not self.find_last_checkpoint():
            return
        stored_config = self.read_any_config()
        mutable_names = (
            POOL_SETTINGS_MUTABLE_ON_RESUME if isinstance(config, PoolConfig) else SETTINGS_MUTABLE_ON_RESUME
        )
        for name, value in config:  # The first is `preset`, which determines the others' names.
            stored_value = getattr(stored_config, name)
            if value != stored_value and name not in mutable_names:
                raise InputError(
                    f"{self.directory} holds a run with another {name} ({stored_value}, not {value}): "
                    "choose another --output."
                )

    def initialize(self, config: AnyConfig) -> None:
        """Create the directory and store `config`. Raise `InputError` if a checkpoint there has other settings."""
        self.validate_resumable(config)
        self.directory.mkdir(parents=True, exist_ok=True)
        write_atomic(self._config_path, config.model_dump_json(indent=2).encode())

    def find_last_checkpoint(self) -> Path | None:
        return max(self.directory.glob("checkpoint-*"), default=None)

    def load_checkpoint(self, accelerator: Accelerator) -> LossHistory:
        """Restore the last checkpoint into `accelerator` and return its history, which is empty for a new run."""
        checkpoint = self.find_last_checkpoint()
        if checkpoint is None:
            return []
        accelerator.load_state(checkpoint)
        history: LossHistory = json.loads((checkpoint / "history.json").read_bytes())
        return history

    def save_checkpoint(self, accelerator: Accelerator, history: LossHistory) -> None:
        """Save the state of `accelerator` with `history`, and delete older checkpoints. Every process must call it.

        The checkpoint is renamed into place when complete, so that a killed run keeps the previous one.
        """
        staging_directory = self.directory / "unfinished-checkpoint"
        accelerator.save_state(staging_directory)
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            write_atomic(staging_directory / "history.json", json.dumps(history).encode())
            staging_directory.rename(self.directory / f"checkpoint-{int(history[-1]['step']):09}")
            for old_checkpoint in sorted(self.directory.glob("checkpoint-*"))[:-1]:
                shutil.rmtree(old_checkpoint)
        accelerator.wait_for_everyone()

    def save_components(
        self, components: Mapping[str, Stateful], step: int, seconds: float, history: LossHistory
    ) -> None:
        """Replace the checkpoint of an `encoder` or `standard` run. `seconds` is the training time so far."""
        states = {name: component.state_dict() for name, component in components.items()}
        with open_atomic(self._components_path, sync=True) as file:
            torch.save({"step": step, "seconds": seconds, "history": history, "states": states}, file)

    def load_components(
        self, components: Mapping[str, Stateful], device: torch.device
    ) -> tuple[int, float, LossHistory]:
        """Restore `components`, and return the other arguments of `save_components`. A new run starts from zero."""
        if not self._components_path.exists():
            return 0, 0.0, []
        checkpoint = torch.load(self._components_path, device, weights_only=True)
        for name, component in components.items():
            component.load_state_dict(checkpoint["states"][name])
        return checkpoint["step"], checkpoint["seconds"], checkpoint["history"]

    def save_mean_landmarks(self, mean_landmarks: np.ndarray) -> None:
        with open_atomic(self._mean_landmarks_path, sync=True) as file:
            np.save(file, mean_landmarks)

    def load_mean_landmarks(self) -> np.ndarray:
        return np.asarray(np.load(self._mean_landmarks_path))

    def save_best_weights(self, network: torch.nn.Module, step: int) -> None:
        weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
        write_atomic(self.best_weights_path, safetensors.torch.save(weights, {"step": str(step)}), sync=True)

    def require_best_weights(self) -> None:
        """Raise `InputError` if the directory has no trained weights."""
        if not self.best_weights_path.is_file():
            raise InputError(f"{self.directory} holds no trained weights: name the --output of `demorphctl train`.")

    def load_best_weights(self, network: torch.nn.Module) -> int:
        """Load the best weights into `network`, and return the step at which they were saved."""
        network.load_state_dict(safetensors.torch.load_file(self.best_weights_path))
        with safetensors.safe_open(self.best_weights_path, "pt") as file:
            return int(file.metadata()["step"])
