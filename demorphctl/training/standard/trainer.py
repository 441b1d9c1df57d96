"""The `standard` generator's losses and its training step."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from demorphctl.training.encoder.network import MixtureEncoder
from demorphctl.training.optimization import ModelOptimizer, Stateful, WeightAverage
from demorphctl.training.pool_config import StandardConfig
from demorphctl.training.standard.discriminator import PatchDiscriminator
from demorphctl.training.standard.generator import LANDMARK_SCALE, GeneratorInput, StandardGenerator, shift_identity
from demorphctl.training.standard.samples import GeneratorBatch
from demorphctl.training.synthesis.imaging import (
    resize_images,
    sample_bernoulli,
    sample_uniform,
    smooth_images,
)
from demorphctl.training.synthesis.morphing import FaceBatch
from demorphctl.training.synthesis.pool import Labeler
from demorphctl.training.synthesis.teachers import compute_channel_cosines, normalize_channels


class _Prediction(NamedTuple):
    """The generated faces of a batch, with what each is compared to."""

    faces: FaceBatch
    painted: Tensor
    morph: Tensor
    target_face: Tensor
    mask: Tensor
    expected_identity: Tensor


class GeneratorTrainer:
    def __init__(
        self,
        generator: StandardGenerator,
        discriminator: PatchDiscriminator,
        encoder: MixtureEncoder,
        labeler: Labeler,
        label_mean: Tensor,
        config: StandardConfig,
    ) -> None:
        self.generator = generator.train()
        self.discriminator = discriminator
        self.average = WeightAverage(generator, min_rate=0.003)
        self.optimizer = ModelOptimizer(generator, 0.03, (0.8, 0.99), 10.0, head_scale=0.5)
        self.discriminator_optimizer = ModelOptimizer(discriminator, 0.03, (0.3, 0.99), 5.0, use_muon=False)
        self._encoder = encoder.eval().requires_grad_(False)
        self._labeler = labeler
        self._label_mean = label_mean
        self._config = config
        self._generate = self._generate_faces
        self._score_identity = self._compute_identity_losses
        self._score_discriminator = discriminator.compute_own_loss
        self._score_realism = discriminator.compute_generator_losses

    def enable_compilation(self) -> None:
        for name in ("_generate", "_score_identity", "_score_discriminator", "_score_realism"):
            setattr(self, name, torch.compile(getattr(self, name), dynamic=False))

    def list_components(self) -> dict[str, Stateful]:
        return {
            "generator": self.generator,
            "average": self.average.model,
            "optimizer": self.optimizer,
            "discriminator": self.discriminator,
            "discriminator_optimizer": self.discriminator_optimizer,
        }

    def train_step(self, batch: GeneratorBatch, progress: float) -> dict[str, Tensor]:
        """Learn from `batch`, and return the losses. `progress` runs from 0 to 1, and lowers the learning rate."""
        config = self._config
        schedule = min(1, (1.03 - progress) / 0.6)
        prediction, losses = self._generate(batch)
        morph = prediction.morph.detach()
        mask = prediction.mask.detach()
        self.discriminator.requires_grad_(True)
        discriminator_loss, real_maps = self._score_discriminator(
            morph, prediction.painted.detach(), prediction.target_face.detach(), mask
        )
        self.discriminator_optimizer.minimize_loss(discriminator_loss, config.discriminator_learning_rate * schedule)
        self.discriminator.requires_grad_(False)
        losses |= self._score_realism(morph, prediction.painted, mask, real_maps)
        faces = FaceBatch(prediction.faces.images, prediction.faces.landmarks.detach())
        losses |= self._score_identity(faces, mask, prediction.expected_identity.detach())
        total = torch.stack([weight * losses[name] for name, weight in config.loss_weights]).sum()
        self.optimizer.minimize_loss(total, config.learning_rate * schedule)
        self.average.update_weights(self.optimizer.step_count)
        return {name: loss.detach() for name, loss in losses.items()} | {"discriminator": discriminator_loss.detach()}

    def _generate_faces(self, batch: GeneratorBatch) -> tuple[_Prediction, dict[str, Tensor]]:
        """Run the first rows differentially, for one face each, and the other rows reference-free, for two."""
        split = round(len(batch.morph) * self._config.differential_fraction)
        labels = batch.target_labels

        def repeat_rows(tensor: Tensor) -> Tensor:
            return torch.cat([tensor, tensor[split:]])

        def select_targets(tensor: Tensor) -> Tensor:
            return torch.cat([tensor[:, 1], tensor[split:, 0]])

        has_reference = (torch.arange(len(labels), device=labels.device) < split).float()[:, None]
        inputs = GeneratorInput(batch.morph, batch.reference, batch.embeddings, batch.shapes, has_reference)
        context, maps = self.generator.encode(inputs)
        hidden = self.generator.estimate_hidden_identity(context, batch.embeddings)[:split]
        # The cross-road assignment: each end of the axis takes the true face that it points to.
        embeddings = batch.embeddings[split:]
        alignment = compute_channel_cosines(embeddings[:, 2], labels[split:, 1] - labels[split:, 0]).sum(
            1, keepdim=True
        )
        step = alignment.sign() * sample_uniform(alignment, 0.1, 0.9)
        estimate = torch.cat([hidden.detach(), shift_identity(embeddings, step), shift_identity(embeddings, -step)])
        # Identities that are moved toward the truth teach the decoder to draw the identity that it is given.
        truth = normalize_channels(select_targets(labels))
        certainty = sample_bernoulli(truth, 0.4) * sample_uniform(truth)
        identity = normalize_channels(torch.lerp(estimate, truth, certainty))
        inputs = GeneratorInput(*(repeat_rows(tensor) for tensor in inputs))
        face = self.generator.decode(
            inputs, repeat_rows(context), [repeat_rows(features) for features in maps], identity, certainty
        )
        mask = torch.sigmoid(resize_images(repeat_rows(batch.face_distance), self._config.image_size) / 2)
        target_face = select_targets(batch.target_faces)
        # Without a reference the true face is mostly unknown, and a strong pull toward it would return the morph.
        target_weight = 0.5 + 0.5 * inputs.has_reference[..., None]
        pixel_error = (face.painted - target_face).abs() * (0.2 + 0.8 * mask)
        shape_error = F.smooth_l1_loss(face.offsets, select_targets(batch.target_offsets), reduction="none", beta=1.2)
        losses = {
            "pixel": (pixel_error * target_weight[..., None]).mean(),
            "shape": (shape_error * target_weight).mean() / LANDMARK_SCALE,
            "estimate": 1 - compute_channel_cosines(hidden, labels[:split, 1]).mean(),
        }
        faces = FaceBatch(face.image, repeat_rows(batch.landmarks) + face.offsets)
        expected_identity = identity + (0.15 + 0.85 * inputs.has_reference) * truth
        return _Prediction(faces, face.painted, inputs.morph, target_face, mask, expected_identity), losses

    def _compute_identity_losses(self, faces: FaceBatch, mask: Tensor, expected_identity: Tensor) -> dict[str, Tensor]:
        """Compare embeddings of noisy, blurred and misaligned copies, so that no fine pattern can fool the networks."""
        images = faces.images
        ground = sample_uniform(images, 0.3, 0.8)
        images = torch.lerp(images, ground.expand_as(images), (1 - mask) * sample_bernoulli(images, 0.5))
        images = torch.lerp(images, smooth_images(smooth_images(images)), sample_uniform(images))
        noise = resize_images(torch.randn_like(images[..., ::2, ::2]), self._config.image_size)
        faces = FaceBatch(images + sample_uniform(images, 0, 0.05) * noise, faces.landmarks)
        labels = self._labeler(faces, 2.0, sample_uniform(images) < 0.5).flatten(1) - self._label_mean
        teacher_distances = 1 - compute_channel_cosines(labels, expected_identity).mean(0)
        embedding = self._encoder(self._encoder.crop_faces(faces, 2.0)).embedding
        return {
            "first_teacher": teacher_distances[0],
            "second_teacher": teacher_distances[1],
            "encoder": 1 - compute_channel_cosines(embedding, expected_identity).mean(),
        }
