"""Simulate the template of another capture session. No warp or filter reproduces years of aging in an image, but the
distance that a template moves in that time has been measured."""

import numpy as np

from demorphctl.search.fusion import SessionVariation
from demorphctl.search.gallery import Gallery
from demorphctl.search.templates import compute_embedding_norm

_NOISE_SAMPLE_SIZE = 1024
"""Number of portraits from which the direction of the aging noise is drawn."""


class AgingSimulator:
    def __init__(self, gallery: Gallery, variation: SessionVariation) -> None:
        self._gallery = gallery
        self._variation = variation
        self._sample_vectors = gallery.get_portrait_vectors(gallery.sample_rows(_NOISE_SAMPLE_SIZE))
        # A sample with fewer portraits than a channel has dimensions spans too few directions, and noise drawn from it
        # would align with each portrait too often. Such channels get a larger fraction of isotropic noise.
        sample_size, vector_dim = self._sample_vectors.shape
        self._sample_noise_fraction = np.zeros(vector_dim, np.float32)
        for columns in gallery.normalizer.layout.channels.values():
            self._sample_noise_fraction[columns] = sample_size / (sample_size + columns.stop - columns.start)

    def get_other_session(self, subject_index: int, row: int, rng: np.random.Generator) -> np.ndarray:
        """Return a reference of `subject_index` that owes nothing to the capture session of their portrait `row`.

        It is the subject's other portraits if they have any, and otherwise simulated.
        """
        gallery = self._gallery
        other_rows = [other_row for other_row in gallery.get_subject_rows(subject_index) if other_row != row]
        if other_rows:
            return gallery.fuse_portraits(other_rows)
        embedding_norm = compute_embedding_norm(gallery.templates[row])
        return self._add_aging_noise(gallery.get_portrait_vectors([row])[0], embedding_norm, rng)

    def _add_aging_noise(self, vector: np.ndarray, embedding_norm: float, rng: np.random.Generator) -> np.ndarray:
        """Return `vector` with noise that is orthogonal to it, along directions in which the gallery's faces vary."""
        normalizer = self._gallery.normalizer
        variation = self._variation
        sample_weights = rng.standard_normal(len(self._sample_vectors), np.float32)
        sample_noise = normalizer.normalize_channels(sample_weights @ self._sample_vectors)
        isotropic_noise = normalizer.normalize_channels(rng.standard_normal(len(vector), np.float32))
        fraction = self._sample_noise_fraction
        noise = np.sqrt(fraction) * sample_noise + np.sqrt(1 - fraction) * isotropic_noise
        noise = normalizer.compute_residual(noise, vector)

        distance_scale = np.exp(rng.normal(variation.log_distance_model(embedding_norm), variation.log_distance_std))
        aged_vector = vector.copy()
        for channel, columns in normalizer.layout.channels.items():
            cosine = variation.cosine[channel] ** distance_scale
            aged_vector[columns] = cosine * vector[columns] + np.sqrt(1 - cosine**2) * noise[columns]
        return aged_vector
