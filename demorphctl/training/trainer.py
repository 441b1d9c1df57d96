"""The adversarial training loop."""

import math
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import Tensor
from torch.utils.data import DataLoader

from demorphctl.errors import DemorphError
from demorphctl.progress import Progress, ignore_progress
from demorphctl.training.config import TrainingConfig
from demorphctl.training.datasets import read_dataset, validate_disjoint_subjects
from demorphctl.training.identity_network import IdentityNetwork
from demorphctl.training.losses import compute_adversarial_loss, compute_reconstruction_loss
from demorphctl.training.monitoring import write_loss_curves, write_sample_grid
from demorphctl.training.networks import DcGan, Discriminator
from demorphctl.training.run_directory import LossHistory, TrainingRun
from demorphctl.training.samples import SampleDataset

WARMUP_STEPS = 100
SELECTION_LOSS = "validation_reconstruction"
"""The checkpoint with the lowest value of this loss supplies the best weights."""


def train_model(config: TrainingConfig, run_directory: Path, progress: Progress = ignore_progress) -> LossHistory:
    """Train, resuming from the last checkpoint in `run_directory` if any. Return the losses at each checkpoint."""
    train_set, validation_set = _load_sample_datasets(config)
    run = TrainingRun(run_directory)
    accelerator = Accelerator(mixed_precision=config.precision)
    with accelerator.main_process_first():
        run.initialize(config)
        trainer = Trainer(config, run, accelerator, train_set)
    trainer.prepare()
    history = run.load_checkpoint(accelerator)
    completed_steps = int(history[-1]["step"]) if history else 0
    previous_seconds = history[-1]["seconds"] if history else 0.0

    samples_per_step = config.batch_size * accelerator.num_processes
    total_steps = config.steps or math.ceil(config.epochs * train_set.samples_per_epoch / samples_per_step)
    process_offset = config.batch_size * accelerator.process_index
    first_indices = (step * samples_per_step + process_offset for step in range(completed_steps, total_steps))
    batches = [range(first_index, first_index + config.batch_size) for first_index in first_indices]

    recent_losses: list[dict[str, float]] = []
    start_time = time.monotonic()
    loader = _create_loader(train_set, batches, config.loader_processes)
    for step, (inputs, targets) in enumerate(loader, completed_steps + 1):
        recent_losses.append(trainer.train_step(inputs, targets, get_lr_multiplier(config, step, total_steps)))
        if step % config.checkpoint_every == 0 or step == total_steps:
            row = {"step": step, "seconds": round(previous_seconds + time.monotonic() - start_time, 1)}
            history.append(row | _compute_mean_losses(recent_losses) | trainer.validate(validation_set, step))
            if not math.isfinite(history[-1][SELECTION_LOSS]):
                raise DemorphError(
                    f"Training diverged before step {step}: "
                    f"lower learning_rate from {config.learning_rate:g} and start a new run."
                )
            trainer.save_progress(history)
            recent_losses.clear()
        progress("Training", step, total_steps)
    accelerator.end_training()
    return history


def get_lr_multiplier(config: TrainingConfig, step: int, total_steps: int) -> float:
    """Return the learning rates' factor at `step`. The cosine schedule warms up linearly and decays from 1 to 0.02."""
    if config.schedule == "constant":
        return 1
    return min(step / WARMUP_STEPS, 0.02 + 0.49 * (1 + math.cos(math.pi * step / total_steps)))


class Trainer:
    """The generator and the discriminator with their optimizers. Call `prepare` before the first step."""

    def __init__(
        self, config: TrainingConfig, run: TrainingRun, accelerator: Accelerator, train_set: SampleDataset
    ) -> None:
        self._config = config
        self._run = run
        self._accelerator = accelerator
        set_seed(config.seed)
        is_new_run = run.find_last_checkpoint() is None
        self._network = DcGan(config, run.directory, pretrained=is_new_run)
        appearance_model = getattr(self._network.generator, "sketch", None)
        if appearance_model and is_new_run:
            appearance_model.fit(*train_set.embed_portraits())
        self._discriminator = Discriminator(config)
        self._identity_network = None
        if config.identity_matcher:
            dtype = torch.bfloat16 if config.precision == "bf16" else torch.float32
            self._identity_network = IdentityNetwork(config.identity_matcher, accelerator.device, dtype)

    def prepare(self) -> None:
        """Create the optimizers, move the networks to the device, and wrap them for distributed training."""
        generator_optimizer = self._create_optimizer(self._network)
        discriminator_optimizer = self._create_optimizer(self._discriminator)
        # The order of the arguments determines the file names in a checkpoint.
        self._network, self._discriminator, self._generator_optimizer, self._discriminator_optimizer = (
            self._accelerator.prepare(self._network, self._discriminator, generator_optimizer, discriminator_optimizer)
        )
        set_seed(self._config.seed, device_specific=True)

    def train_step(self, inputs: list[Tensor], targets: Tensor, lr_multiplier: float) -> dict[str, float]:
        """Update the generator and then the discriminator on one batch, and return the loss terms by name."""
        config = self._config
        targets = targets.to(self._accelerator.device)
        inputs = [tensor.to(self._accelerator.device) for tensor in inputs]
        images = inputs[0]

        generated = self._network(*inputs)
        losses, paired_targets = compute_reconstruction_loss(generated, targets, config, self._identity_network)
        if config.discriminator == "normalised":
            real_faces = paired_targets
        else:  # The authors give the discriminator the targets in a random order, drawn once for the batch.
            real_faces = targets.roll(3 * int(torch.randint(2, ())), dims=1)
        frozen_discriminator = self._accelerator.unwrap_model(self._discriminator).requires_grad_(False)
        losses["adversarial"] = compute_adversarial_loss(frozen_discriminator(images, generated), config, is_real=True)
        generator_loss = losses["reconstruction"] + config.adversarial_weight * losses["adversarial"]
        self._step_optimizer(self._generator_optimizer, generator_loss, lr_multiplier * config.learning_rate)
        frozen_discriminator.requires_grad_(True)

        logits = self._discriminator(torch.cat([images, images]), torch.cat([real_faces, generated.detach()]))
        real_logits, generated_logits = logits.chunk(2)
        real_loss = compute_adversarial_loss(real_logits, config, is_real=True)
        generated_loss = compute_adversarial_loss(generated_logits, config, is_real=False)
        losses["discriminator"] = (real_loss + generated_loss) / 2
        learning_rate = lr_multiplier * config.discriminator_learning_rate
        self._step_optimizer(self._discriminator_optimizer, losses["discriminator"], learning_rate)
        return {name: loss.item() for name, loss in losses.items()}

    @torch.no_grad()
    def validate(self, validation_set: SampleDataset, step: int) -> dict[str, float]:
        """Return the mean loss terms on `validation_set`, and write the first batch as the sample grid of `step`."""
        config = self._config
        if not config.pixel_weight:  # The ablation without a pixel loss still needs one to select its best weights.
            config = config.model_copy(update={"pixel_weight": 1})
        device = self._accelerator.device
        network = self._accelerator.unwrap_model(self._network).eval()
        indices = range(config.validation_morphs)
        batches = [indices[first : first + config.batch_size] for first in indices[:: config.batch_size]]
        batch_losses = []
        for batch_index, (inputs, targets) in enumerate(_create_loader(validation_set, batches, process_count=0)):
            generated = network(*(tensor.to(device) for tensor in inputs))
            losses, paired_targets = compute_reconstruction_loss(
                generated, targets.to(device), config, self._identity_network
            )
            if batch_index == 0 and self._accelerator.is_main_process:
                write_sample_grid(self._run.directory, step, inputs[0], generated, paired_targets)
            batch_losses.append({f"validation_{name}": loss.item() for name, loss in losses.items()})
        network.train()
        return _compute_mean_losses(batch_losses)

    def save_progress(self, history: LossHistory) -> None:
        """Write the checkpoint and the loss curves, and the weights if the last row of `history` is the best."""
        if self._accelerator.is_main_process:
            if history[-1][SELECTION_LOSS] <= min(row[SELECTION_LOSS] for row in history):
                self._run.save_best_weights(self._accelerator.unwrap_model(self._network), int(history[-1]["step"]))
            write_loss_curves(self._run.directory, history)
        self._run.save_checkpoint(self._accelerator, history)

    def _create_optimizer(self, network: torch.nn.Module) -> torch.optim.Optimizer:
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        return torch.optim.Adam(parameters, betas=self._config.betas, fused=True)

    def _step_optimizer(self, optimizer: torch.optim.Optimizer, loss: Tensor, learning_rate: float) -> None:
        (parameter_group,) = optimizer.param_groups
        parameter_group["lr"] = learning_rate
        self._accelerator.backward(loss)
        if self._config.max_gradient_norm:
            self._accelerator.clip_grad_norm_(parameter_group["params"], self._config.max_gradient_norm)
        optimizer.step()
        optimizer.zero_grad()


def _load_sample_datasets(config: TrainingConfig) -> tuple[SampleDataset, SampleDataset]:
    """Return the training set and the validation set, which have no subject in common."""
    dataset = read_dataset(config.data, config.sources)
    if config.validation:
        train_files = dataset
        validation_files = read_dataset(config.validation, config.sources)
    else:
        train_files, validation_files = dataset.split(config.seed, config.train_share, config.split_file)
    validate_disjoint_subjects(train_files, validation_files)
    return SampleDataset(train_files, config, config.composites), SampleDataset(validation_files, config)


def _create_loader(
    dataset: SampleDataset, batches: list[range], process_count: int
) -> DataLoader[tuple[list[Tensor], Tensor]]:
    return DataLoader(
        dataset,  # type: ignore[arg-type]
        batch_sampler=batches,  # type: ignore[arg-type]
        num_workers=process_count,
        # Spawned on every platform, because forking a process that runs ONNX Runtime's threads is not safe.
        multiprocessing_context="spawn" if process_count else None,
        # Otherwise starting a loader draws from the global generator, which dropout uses, and a resumed run differs.
        generator=torch.Generator(),
    )


def _compute_mean_losses(batch_losses: list[dict[str, float]]) -> dict[str, float]:
    return {name: sum(losses[name] for losses in batch_losses) / len(batch_losses) for name in batch_losses[0]}
