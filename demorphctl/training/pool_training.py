"""The training loop of the presets `encoder` and `standard`."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from demorphctl.errors import DemorphError, UnavailableError
from demorphctl.progress import Progress, ignore_progress
from demorphctl.training.encoder.task import EncoderTask
from demorphctl.training.monitoring import write_accuracy_curves, write_loss_curves
from demorphctl.training.optimization import Stateful
from demorphctl.training.pool_config import EncoderConfig, PoolConfig, StandardConfig
from demorphctl.training.run_directory import LossHistory, TrainingRun
from demorphctl.training.standard.task import StandardTask
from demorphctl.training.synthesis.pool import PoolLoader

SELECTION_LOSS = "validation_total"
"""The validation with the lowest value supplies the best weights. If a task has no such loss, the last one does."""


class PoolTask(Protocol):
    @property
    def network(self) -> nn.Module:
        """The moving average of the trained network, which is validated and exported."""

    @property
    def components(self) -> Mapping[str, Stateful]:
        """The networks and optimizers that a checkpoint holds, by name."""

    def train_step(self, progress: float) -> dict[str, Tensor]:
        """Learn from the next batch, and return the losses. `progress` runs from 0 to 1."""

    def validate(self, step: int) -> dict[str, float]:
        """Return losses named `validation_LOSS`, and accuracies named `dev/MEASURE/SERIES`."""


def train_on_pool(
    config: EncoderConfig | StandardConfig,
    run_directory: Path,
    progress: Progress = ignore_progress,
    report_row: Callable[[dict[str, float]], None] = lambda row: None,
) -> LossHistory:
    """Train, resuming from the checkpoint in `run_directory` if any. Return one row for each validation."""
    run = TrainingRun(run_directory)
    run.validate_resumable(config)
    loader = PoolLoader(config, run_directory, _select_device(config), progress)
    run.initialize(config)
    is_new_run = run.find_last_checkpoint() is None
    task: PoolTask
    if isinstance(config, EncoderConfig):
        task = EncoderTask(config, loader, is_new_run)
    else:
        task = StandardTask(config, loader, run, is_new_run)
    completed_steps, previous_seconds, history = run.load_components(task.components, loader.device)
    start_time = time.monotonic() - previous_seconds
    recent_losses: dict[str, list[Tensor]] = defaultdict(list)

    def validate_weights(step: int) -> None:
        row = {"step": step, "samples": step * config.batch_size, "seconds": round(time.monotonic() - start_time, 1)}
        row |= {name: torch.stack(losses).mean().item() for name, losses in recent_losses.items()}
        recent_losses.clear()
        history.append(row | task.validate(step))
        if step and _is_last_row_best(history):
            run.save_best_weights(task.network, step)
        write_loss_curves(run_directory, history)
        write_accuracy_curves(run_directory, history)
        report_row(history[-1])

    if is_new_run:
        validate_weights(0)
    elif completed_steps >= config.steps and history[-1]["step"] < completed_steps:  # `steps` was lowered.
        validate_weights(completed_steps)
        run.save_components(task.components, completed_steps, previous_seconds, history)
    for step in range(completed_steps + 1, config.steps + 1):
        # A seed for each step, so that a resumed run does not repeat its first samples.
        torch.manual_seed(int(np.random.SeedSequence([config.seed, step]).generate_state(1)[0]))
        for name, loss in task.train_step((step - 1) / config.steps).items():
            recent_losses[name].append(loss)
        is_validation_due = step % config.validate_every == 0 or step == config.steps
        if is_validation_due or step % config.checkpoint_every == 0:
            _validate_finite_weights(task.network, step, config)
            if is_validation_due:
                validate_weights(step)
            run.save_components(task.components, step, time.monotonic() - start_time, history)
        progress("Training", step, config.steps)
    return history


def _select_device(config: PoolConfig) -> torch.device:
    if config.device == "cpu" or not torch.cuda.is_available():
        if config.device == "cuda":
            raise UnavailableError("device='cuda' needs a GPU that PyTorch can use: choose 'cpu' or 'auto'.")
        return torch.device("cpu")
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda")


def _is_last_row_best(history: LossHistory) -> bool:
    losses = [row.get(SELECTION_LOSS, math.inf) for row in history if row["step"]]
    return losses[-1] <= min(losses)


def _validate_finite_weights(network: nn.Module, step: int, config: PoolConfig) -> None:
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        raise DemorphError(
            f"Training diverged before step {step}: lower learning_rate from {config.learning_rate:g} and run it again."
        )
