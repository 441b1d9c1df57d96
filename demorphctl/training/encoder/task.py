"""A run of the preset `encoder`: its network, samples and validation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY, load_model
from demorphctl.training.config import FACE_ENCODER
from demorphctl.training.encoder.network import EncoderOutput, MixtureEncoder
from demorphctl.training.encoder.search_trial import SearchTrial
from demorphctl.training.encoder.trainer import EncoderBatch, EncoderSampler, EncoderTrainer, compute_losses
from demorphctl.training.encoder.weights import initialize_encoder
from demorphctl.training.pool_config import EncoderConfig
from demorphctl.training.synthesis.batching import concatenate_batches, get_chunk_size, move_to_device
from demorphctl.training.synthesis.pool import FacePool, PoolLoader, sample_alphas
from demorphctl.training.synthesis.teachers import compute_channel_cosines

_MAX_CALIBRATION_CROPS = 512


class EncoderTask:
    """Implements `PoolTask`."""

    def __init__(self, config: EncoderConfig, loader: PoolLoader, is_new_run: bool) -> None:
        self._config = config
        self._chunk_size = get_chunk_size(loader.device)
        self._trials = {path.stem.removeprefix("dev-"): SearchTrial.read_file(path) for path in config.dev_trials}
        initial_model = load_model(config.initial_weights or BUNDLED_MODELS_DIRECTORY / FACE_ENCODER)
        train_pool, dev_pool = loader.load_pools(config.synthesis_size)

        torch.manual_seed(config.seed)
        encoder = move_to_device(MixtureEncoder(config.adapter_scale), loader.device)
        dev_sampler = EncoderSampler(dev_pool, encoder, composite_fractions=(0, 0))
        self._validation_batch = self._sample_in_chunks(dev_sampler, config.validation_morphs)
        if not self._trials:
            self._trials["held_out"] = self._build_trial(dev_pool, dev_sampler, encoder)
        self._sampler = EncoderSampler(train_pool, encoder, config.composite_fractions)
        if is_new_run:
            batch = self._sample_in_chunks(self._sampler, min(_MAX_CALIBRATION_CROPS, 4 * train_pool.real_count))
            labels = torch.lerp(batch.first_labels, batch.second_labels, batch.alpha[:, None])
            initialize_encoder(encoder, initial_model, batch.crops, labels)
        if config.freeze_layers:
            encoder.freeze_layers()
        self._trainer = EncoderTrainer(encoder, config)
        if config.compile:
            self._sampler.enable_compilation()
            self._trainer.enable_compilation()
        self.network = self._trainer.average.model
        self.components = self._trainer.list_components()
        self._batches = self._sampler.iter_batches(config.batch_size, config.group_size)

    def train_step(self, progress: float) -> dict[str, Tensor]:
        return self._trainer.train_step(next(self._batches), progress)

    @torch.no_grad()
    def validate(self, step: int) -> dict[str, float]:
        batch = self._validation_batch
        output: EncoderOutput = concatenate_batches(
            [self.network(crops) for crops in batch.crops.split(self._chunk_size)]
        )
        losses = compute_losses(output, batch, self._config)
        measures = {f"validation_{name}": loss.item() for name, loss in losses.items()}
        correlations = compute_channel_cosines(output.axis, batch.second_labels - batch.first_labels)[:, 0].abs()
        is_even = batch.alpha == 0.5
        is_spliced = batch.is_spliced > 0
        for name, is_selected in (
            ("all", is_even),
            ("splices", is_even & is_spliced),
            ("blends", is_even & ~is_spliced),
        ):
            measures[f"dev/axis_correlation/{name}"] = correlations[is_selected].mean().item()
        for trial_name, trial in self._trials.items():
            for name, value in trial.measure_accuracy(self.network, self._chunk_size).items():
                measures[f"dev/{name}/{trial_name}"] = value
        return measures

    def _sample_in_chunks(self, sampler: EncoderSampler, count: int) -> EncoderBatch:
        chunk_count = -(-count // self._chunk_size)
        return concatenate_batches([sampler.sample_batch(count // chunk_count) for _ in range(chunk_count)])

    def _build_trial(self, pool: FacePool, sampler: EncoderSampler, encoder: MixtureEncoder) -> SearchTrial:
        """Enrol each held-out subject's first photo, and make the probes from the last. Every other one is a morph."""
        _, photo_counts = pool.subjects.unique_consecutive(return_counts=True)
        last_rows = photo_counts.cumsum(0) - 1
        first_rows = last_rows - photo_counts + 1
        probe_count = self._config.validation_morphs
        applicants = torch.randint(len(last_rows), (probe_count,), device=last_rows.device)
        hidden = (applicants + torch.randint_like(applicants, 1, len(last_rows))) % len(last_rows)
        is_morph = torch.arange(probe_count, device=last_rows.device) % 2 == 0
        alpha = sample_alphas(probe_count, last_rows.device) * is_morph

        def iter_crops() -> Iterator[Tensor]:
            for chunk in torch.arange(probe_count).tensor_split(-(-probe_count // self._chunk_size)):
                yield sampler.render_crops(last_rows[applicants[chunk]], last_rows[hidden[chunk]], alpha[chunk])[0]
            for rows in first_rows.split(self._chunk_size):
                yield encoder.crop_faces(pool.get_faces(rows, mirror_probability=0))

        crops = torch.cat([(chunk * 255).round().byte().cpu() for chunk in iter_crops()])
        return SearchTrial(crops, applicants.cpu(), torch.where(is_morph, hidden, -1).cpu())
