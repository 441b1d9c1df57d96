"""Train the single-image morph detector on the `train` subjects: python export/recipes/blending.py DATA"""

import sys
from pathlib import Path

import cv2
import numpy as np
from portrait_datasets import TRAINING_DATA_CREDIT, load_training_faces
from sklearn.neural_network import MLPClassifier

from demorphctl.faces.detector import get_cpu_detector
from demorphctl.faces.embedding import load_embedding_model
from demorphctl.faces.face import AlignedFace
from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY, PartManifest, load_model, write_manifest
from demorphctl.models.runtime import Runtime
from demorphctl.morphs.blend import MorphParameters, morph_faces
from demorphctl.morphs.capture import jitter_tone, simulate_enrolled_portrait
from demorphctl.search.morph_detector import SingleImageMorphDetector, extract_morph_features
from demorphctl.search.templates import compute_embedding_norm
from demorphctl.threads import disable_library_threads

EXAMPLE_COUNT = 12_000
ACCOMPLICE_CANDIDATE_COUNT = 24
NETWORK_COUNT = 5
SHARPENED_FRACTION = 0.55
EMBEDDING_NORM_NOISE = 0.06
"""Relative noise. The mixture network was trained on these subjects, so its norms vary less than on unseen ones."""


def degrade_pixels(pixels: np.ndarray, is_morph: bool, rng: np.random.Generator) -> np.ndarray:
    """Resample `pixels`, then sharpen them or simulate an enrolled portrait."""
    resampling_count = rng.choice(2, p=(0.7, 0.3))
    if not is_morph:
        resampling_count += 1  # Morphing resamples once, and that blur must not separate the classes.
    for _ in range(resampling_count):
        transform = cv2.getRotationMatrix2D((128, 128), rng.normal(0, 1), rng.normal(1, 0.01))
        pixels = cv2.warpAffine(pixels, transform, pixels.shape[:2], borderMode=cv2.BORDER_REPLICATE)
    if rng.random() >= SHARPENED_FRACTION:
        return simulate_enrolled_portrait(pixels, rng)
    amount = rng.uniform(0, 1.5)  # An unsharp mask, as in a camera, offsets the blur of resampling.
    pixels = cv2.addWeighted(pixels, 1 + amount, cv2.GaussianBlur(pixels, (0, 0), 1), -amount, 0)
    return jitter_tone(pixels, rng)


def build_examples(faces_by_subject: dict[str, list[AlignedFace]]) -> tuple[np.ndarray, np.ndarray]:
    """Return features (examples x features) and labels (1 for a morph). Both classes are degraded equally."""
    mixture = load_embedding_model(load_model(BUNDLED_MODELS_DIRECTORY / "mixture"), Runtime())
    faces = [face for subject_faces in faces_by_subject.values() for face in subject_faces]
    face_counts = [len(subject_faces) for subject_faces in faces_by_subject.values()]
    subject_indices = np.repeat(np.arange(len(faces_by_subject)), face_counts)
    embeddings = np.array([mixture.embed(face) for face in faces])
    labels = np.arange(EXAMPLE_COUNT) % 2
    features = []
    for example_index, is_morph in enumerate(labels):
        rng = np.random.default_rng(example_index)
        face_index = example_index // 2 % len(faces)
        face = faces[face_index]
        if is_morph:
            non_mated_indices = np.flatnonzero(subject_indices != subject_indices[face_index])
            candidates = rng.choice(non_mated_indices, ACCOMPLICE_CANDIDATE_COUNT)
            accomplice_index = candidates[(embeddings[candidates] @ embeddings[face_index]).argmax()]
            face = morph_faces(face, faces[accomplice_index], MorphParameters.sample(rng))
        face = get_cpu_detector().fit_landmarks(degrade_pixels(face.pixels, is_morph, rng))
        stored_face = AlignedFace.from_bytes(face.to_bytes())
        embedding_norm = compute_embedding_norm(mixture.embed_unnormalized(face)) * rng.normal(1, EMBEDDING_NORM_NOISE)
        features.append(extract_morph_features(stored_face, embedding_norm))
    return np.array(features), labels


def fit_detector(features: np.ndarray, labels: np.ndarray) -> SingleImageMorphDetector:
    """Train `NETWORK_COUNT` small perceptrons, and return their mean as one wider perceptron."""
    mean = features.mean(axis=0)
    std = features.std(axis=0)
    networks = [
        MLPClassifier(32, alpha=1, max_iter=60, random_state=seed).fit((features - mean) / std, labels)
        for seed in range(NETWORK_COUNT)
    ]
    hidden_weights = np.hstack([network.coefs_[0] for network in networks]) / std[:, None]
    hidden_biases = np.hstack([network.intercepts_[0] for network in networks]) - mean @ hidden_weights
    output_weights = np.vstack([network.coefs_[1] for network in networks]).ravel()
    output_bias = sum(network.intercepts_[1] for network in networks)
    hidden_layer = np.vstack([hidden_weights, hidden_biases])
    output_layer = np.r_[output_weights, output_bias] / NETWORK_COUNT
    return SingleImageMorphDetector(hidden_layer.astype("f4"), output_layer.astype("f4"))


def write_bundled_model(detector: SingleImageMorphDetector) -> None:
    model_directory = BUNDLED_MODELS_DIRECTORY / "blending"
    model_directory.mkdir(exist_ok=True)
    detector.save(model_directory / "blending.npz")
    manifest = PartManifest(
        name="blending",
        licence="CC-BY-4.0",
        source="export/recipes/blending.py",
        training_data=f"Morphs of {TRAINING_DATA_CREDIT}",
    )
    write_manifest(model_directory, manifest)


if __name__ == "__main__":
    disable_library_threads()
    features, labels = build_examples(load_training_faces(Path(sys.argv[1]), get_cpu_detector()))
    write_bundled_model(fit_detector(features, labels))
