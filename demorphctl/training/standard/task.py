"""A run of the preset `standard`: its networks, samples and validation."""

import shutil
from collections import defaultdict

import torch
from torch import Tensor

from demorphctl.models.manifest import load_model
from demorphctl.training.encoder.network import MixtureEncoder
from demorphctl.training.encoder.weights import load_exported_encoder
from demorphctl.training.monitoring import write_sample_grid
from demorphctl.training.pool_config import StandardConfig
from demorphctl.training.run_directory import TrainingRun
from demorphctl.training.standard.discriminator import PatchDiscriminator
from demorphctl.training.standard.generator import GeneratorInput, StandardGenerator
from demorphctl.training.standard.samples import GeneratorBatch, GeneratorSampler
from demorphctl.training.standard.trainer import GeneratorTrainer
from demorphctl.training.synthesis.batching import get_chunk_size, move_to_device
from demorphctl.training.synthesis.morphing import FaceBatch
from demorphctl.training.synthesis.pool import MATED_COSINE, FacePool, PoolLoader
from demorphctl.training.synthesis.teachers import CHANNEL_COUNT, compute_channel_cosines, normalize_channels

_VALIDATION_BATCH_SIZE = 8
_VALIDATION_SEPARATION = 0.5
_MAX_CENTERING_FACES = 1024


class StandardTask:
    """Implements `PoolTask`."""

    def __init__(self, config: StandardConfig, loader: PoolLoader, run: TrainingRun, is_new_run: bool) -> None:
        self._run = run
        self._teachers = loader.teachers
        encoder = load_exported_encoder(load_model(config.encoder if is_new_run else run.encoder_directory))
        move_to_device(encoder, loader.device)
        train_pool, self._dev_pool = loader.load_pools(config.image_size)
        if not loader.has_label_mean:
            offset = _measure_label_offset(train_pool, encoder)
            train_pool.shift_labels(offset)
            self._dev_pool.shift_labels(offset)
        if is_new_run:
            # The generator works only with this encoder and this mean shape, so `export` needs both.
            if config.encoder != run.encoder_directory.resolve():
                shutil.copytree(config.encoder, run.encoder_directory, dirs_exist_ok=True)
            run.save_mean_landmarks(train_pool.synthesizer.mean_landmarks.cpu().numpy())

        torch.manual_seed(config.seed)
        dev_sampler = GeneratorSampler(self._dev_pool, encoder, composite_fractions=(0, 0))
        batch_count = config.validation_morphs // _VALIDATION_BATCH_SIZE
        self._validation_batches = [dev_sampler.sample_batch(_VALIDATION_BATCH_SIZE) for _ in range(batch_count)]
        generator = StandardGenerator(train_pool.synthesizer.compute_flow_basis(), config.widths, config.image_size)
        discriminator = PatchDiscriminator(config.discriminator_width)
        for network in (generator, discriminator):
            move_to_device(network, loader.device)
        self._trainer = GeneratorTrainer(
            generator, discriminator, encoder, loader.teachers, train_pool.label_mean, config
        )
        sampler = GeneratorSampler(train_pool, encoder, config.composite_fractions)
        if config.compile:
            sampler.enable_compilation()
            self._trainer.enable_compilation()
        self.network = self._trainer.average.model
        self.components = self._trainer.list_components()
        self._batches = sampler.iter_batches(config.batch_size, config.group_size)

    def train_step(self, progress: float) -> dict[str, Tensor]:
        return self._trainer.train_step(next(self._batches), progress)

    @torch.no_grad()
    def validate(self, step: int) -> dict[str, float]:
        """Judge the generated faces by the teachers, and write the first batch as the sample grid of `step`."""
        values = defaultdict(list)
        for index, batch in enumerate(self._validation_batches):
            inputs = GeneratorInput(*batch[:4], has_reference=torch.ones_like(batch.embeddings[:, 0, :1]))
            (hidden_face,) = self.network(inputs)
            faces = self.network(inputs._replace(has_reference=0 * inputs.has_reference), _VALIDATION_SEPARATION)
            for name, images in (("generated", hidden_face), ("morph", batch.morph)):
                labels = self._label_images(images, batch)
                values[f"dev/hidden_found/{name}"].append(self._is_hidden_first(labels, batch).float())
                values[f"dev/hidden_similarity/{name}"].append(
                    compute_channel_cosines(labels, batch.target_labels[:, 1])
                )
            cosines = compute_channel_cosines(*(self._label_images(face, batch) for face in faces))
            values["dev/face_distance/generated"].append(1 - cosines)
            if index == 0:
                images = torch.cat([batch.morph, batch.reference], dim=1)
                generated = torch.cat([hidden_face, *faces], dim=1)
                write_sample_grid(self._run.directory, step, images, generated, batch.target_faces.flatten(1, 2))
        return {name: torch.cat(tensors).mean().item() for name, tensors in values.items()}

    def _label_images(self, images: Tensor, batch: GeneratorBatch) -> Tensor:
        is_mirrored = torch.tensor(False, device=images.device)
        embeddings: Tensor = self._teachers(FaceBatch(images.clamp(0, 1), batch.landmarks), 0.0, is_mirrored)
        return embeddings.flatten(1) - self._dev_pool.label_mean

    def _is_hidden_first(self, labels: Tensor, batch: GeneratorBatch) -> Tensor:
        """Return whether `labels` are closer to the hidden subject than to any held-out subject but the applicant."""
        gallery = normalize_channels(self._dev_pool.labels)
        contributors = normalize_channels(batch.target_labels)
        is_contributor = (contributors @ gallery.T).amax(1) / CHANNEL_COUNT > MATED_COSINE
        best_other_scores = (labels @ gallery.T).masked_fill(is_contributor, -torch.inf).amax(1)
        return (labels * contributors[:, 1]).sum(1) > best_other_scores


@torch.no_grad()
def _measure_label_offset(pool: FacePool, encoder: MixtureEncoder) -> Tensor:
    """Return the mean of the embeddings less the labels. An encoder from another pool has another center."""
    rows = torch.arange(min(pool.real_count, _MAX_CENTERING_FACES), device=pool.labels.device)
    embeddings = [
        encoder(encoder.crop_faces(pool.get_faces(chunk, mirror_probability=0))).embedding
        for chunk in rows.split(get_chunk_size(rows.device))
    ]
    return (torch.cat(embeddings) - pool.labels[rows]).mean(0)
