"""Fit the combiner on `dev` trials. Run it again whenever a model behind the templates changes.

    python export/recipes/combiner.py MOBILEFACENET DEV_TRIAL...

MOBILEFACENET is that matcher's installed directory. docs/accuracy.md says how a trial is made. Nothing that is fitted
here depends on the matcher, whose weight each workspace's calibration sets.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.linear_model import LinearRegression, LogisticRegression

from demorphctl.decision.policy import SimilarityThresholds
from demorphctl.evaluation.casework.trial import LoadedTrial, load_trial
from demorphctl.faces.detector import FaceDetector
from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY, PartManifest, load_model, write_manifest
from demorphctl.models.runtime import Runtime
from demorphctl.search.fusion import (
    LinearModel,
    ScoreFusion,
    SessionVariation,
    compute_identity_scores,
    compute_texture_scores,
    get_morph_features,
)
from demorphctl.search.gallery import Gallery
from demorphctl.search.normalization import compute_similarity
from demorphctl.search.templates import TemplateExtractor, compute_embedding_norm
from demorphctl.threads import disable_library_threads

BUNDLED_CHANNELS = ("mixture", "second_matcher")
TEXTURE_SCRAMBLE_INTERVAL = 5
"""Every fifth morph is fitted with its texture scrambled, as a GAN's or a diffusion model's would be."""
UNMATCHED_RENEWAL_RATE = 0.05
MATCHED_MORPH_RATE = 0.1
"""`matched` aims to miss the first fraction of bona fide photos, but never takes in more than the second of morphs."""
FALSE_MORPH_ALERT_RATE = 0.005
LOOK_ALIKE_RATE = 0.01
"""Of subjects in a `dev` gallery, whose nearest look-alike passes the thresholds for the same person."""


@dataclass(frozen=True)
class Examples:
    """The photos of one trial whose applicant is enrolled. Each array has a row for each photo."""

    gallery: Gallery
    references: np.ndarray
    """A row for each subject."""
    templates: np.ndarray
    photos: np.ndarray
    is_morph: np.ndarray
    applicants: np.ndarray
    hidden: np.ndarray
    """The hidden person's subject index, or -1."""

    @classmethod
    def from_trial(cls, trial: LoadedTrial) -> Self:
        gallery = trial.gallery
        cases = [
            case for case in trial.cases if case.photo and gallery.get_subject_index(case.truth.applicant) is not None
        ]
        templates = np.array([case.photo.template for case in cases if case.photo])
        hidden = [gallery.get_subject_index(case.truth.hidden) for case in cases]
        return cls(
            gallery=gallery,
            references=np.array(gallery.get_references(range(len(gallery)))),
            templates=templates,
            photos=gallery.normalizer.center_and_normalize(templates),
            is_morph=np.array([bool(case.truth.hidden) for case in cases]),
            applicants=np.array([gallery.get_subject_index(case.truth.applicant) for case in cases]),
            hidden=np.array([-1 if index is None else index for index in hidden]),
        )

    @property
    def similarities(self) -> np.ndarray:
        return np.diag(compute_similarity(self.photos, self.references[self.applicants]))


def build_score_features(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Return (morphs, subjects, features) for the morphs with an enrolled hidden person, and that person's index."""
    normalizer = examples.gallery.normalizer
    references = examples.references
    is_findable = examples.hidden >= 0
    photos = examples.photos[is_findable]
    applicants = examples.applicants[is_findable]
    residuals = normalizer.compute_residual(photos, references[applicants])
    texture = normalizer.layout.channels["texture"]
    residuals[::TEXTURE_SCRAMBLE_INTERVAL, texture] = np.roll(photos, 1, axis=0)[::TEXTURE_SCRAMBLE_INTERVAL, texture]
    features = []
    for channel in BUNDLED_CHANNELS:
        columns = normalizer.layout.channels[channel]
        features.append(residuals[:, columns] @ references[:, columns].T / normalizer.non_mated_std[channel])
    features.append(compute_texture_scores(residuals, references, normalizer))
    crowding = examples.gallery.get_crowding(range(len(references)), references)
    features.append(np.broadcast_to(-crowding, features[0].shape))
    table = np.stack(features, axis=2)
    table[np.arange(len(table)), applicants] = 0
    return table, examples.hidden[is_findable]


def fit_score_weights(trials: Sequence[Examples]) -> list[float]:
    """Fit a conditional logit: the weights under which the hidden person is the likeliest of the whole gallery."""
    tables = [build_score_features(examples) for examples in trials]

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss = 0.0
        gradient = np.zeros(len(weights))
        for table, hidden in tables:
            rows = np.arange(len(table))
            log_probabilities = log_softmax(table @ weights, axis=1)
            loss -= log_probabilities[rows, hidden].mean()
            gradient += (np.einsum("ms,msf->mf", np.exp(log_probabilities), table) - table[rows, hidden]).mean(axis=0)
        return loss, gradient

    start = np.ones(tables[0][0].shape[2])
    return list(minimize(compute_loss, start, jac=True, bounds=[(0, None)] * len(start)).x.round(3).tolist())


def to_linear_model(fitted: LinearRegression | LogisticRegression) -> LinearModel:
    return LinearModel(intercept=np.round(fitted.intercept_, 3).item(), weights=fitted.coef_.ravel().round(3).tolist())


def fit_morph_model(features: np.ndarray, is_morph: np.ndarray) -> tuple[LinearModel, np.ndarray]:
    """Return a logistic regression, and its log-odds for `features`."""
    fitted = LogisticRegression(alpha=0.01, class_weight="balanced").fit(features, is_morph)
    return to_linear_model(fitted), fitted.decision_function(features)


def fit_identity_thresholds(examples: Examples) -> dict[str, float]:
    references = examples.references
    is_non_mated = ~np.eye(len(references), dtype=bool)
    similarities = compute_similarity(references, references) * is_non_mated
    identity_scores = compute_identity_scores(references, references, examples.gallery.normalizer) * is_non_mated
    return {
        "identity_threshold": np.quantile(identity_scores.max(axis=1), 1 - LOOK_ALIKE_RATE),
        "mated_threshold": np.quantile(similarities.max(axis=1), 1 - LOOK_ALIKE_RATE),
        "non_mated_threshold": np.quantile(similarities, 0.999),
        "min_contributor_similarity": np.quantile(similarities, 0.975),
        "min_residual_similarity": np.quantile(similarities, 0.99),
    }


def fit_session_variation(examples: Examples) -> SessionVariation:
    """Fit to the cosines between the bona fide photos of `examples` and their applicants' portraits."""
    is_bona_fide = ~examples.is_morph
    products = examples.photos[is_bona_fide] * examples.references[examples.applicants[is_bona_fide]]
    cosines = {
        channel: products[:, columns].sum(axis=1)
        for channel, columns in examples.gallery.normalizer.layout.channels.items()
    }
    log_distances = np.log(np.log(cosines["mixture"]) / np.log(np.median(cosines["mixture"])))
    norms = np.array([[compute_embedding_norm(template)] for template in examples.templates[is_bona_fide]])
    fitted = LinearRegression().fit(norms, log_distances)
    return SessionVariation(
        cosine={channel: round(float(np.median(values)), 3) for channel, values in cosines.items()},
        log_distance_model=to_linear_model(fitted),
        log_distance_std=round(float((log_distances - fitted.predict(norms)).std()), 3),
    )


def fit_score_fusion(loaded_trials: Sequence[LoadedTrial]) -> ScoreFusion:
    """Fit weights on all trials together. Thresholds and the session variation are those of the hardest trial."""
    trials = [Examples.from_trial(trial) for trial in loaded_trials]
    *channel_weights, crowding_weight = fit_score_weights(trials)
    is_morph = np.concatenate([examples.is_morph for examples in trials])
    features = np.array([get_morph_features(template) for examples in trials for template in examples.templates])
    photo_model, photo_scores = fit_morph_model(features, is_morph)
    similarities = np.concatenate([examples.similarities for examples in trials])
    contributor_model, scores = fit_morph_model(np.c_[photo_scores, similarities], is_morph)
    hardest_trial = min(trials, key=lambda examples: np.median(examples.similarities[~examples.is_morph]))
    thresholds = fit_identity_thresholds(hardest_trial) | {
        "bona_fide_threshold": min(
            np.quantile(scores[~is_morph], 1 - UNMATCHED_RENEWAL_RATE),
            np.quantile(scores[is_morph], MATCHED_MORPH_RATE),
        ),
        "morph_alert_threshold": np.quantile(scores[~is_morph], 1 - FALSE_MORPH_ALERT_RATE),
        "unattributed_morph_alert_threshold": np.quantile(photo_scores[~is_morph], 1 - FALSE_MORPH_ALERT_RATE),
    }
    return ScoreFusion(
        weights=dict(zip((*BUNDLED_CHANNELS, "texture"), channel_weights, strict=True)) | {"matcher": 0},
        crowding_weight=crowding_weight,
        photo_morph_model=photo_model,
        contributor_morph_model=contributor_model,
        similarity_thresholds=SimilarityThresholds(
            **{name: round(float(value), 3) for name, value in thresholds.items()}
        ),
        session_variation=fit_session_variation(hardest_trial),
    )


def write_bundled_model(score_fusion: ScoreFusion) -> None:
    directory = BUNDLED_MODELS_DIRECTORY / "combiner"
    (directory / "combiner.json").write_text(score_fusion.model_dump_json(indent=2) + "\n")
    manifest = PartManifest(
        name="combiner",
        licence="Apache-2.0",
        source="export/recipes/combiner.py",
        training_data="The years trial and the Brazil trial (Fonte: TSE) of the `dev` people",
    )
    write_manifest(directory, manifest)


def main() -> None:
    matcher_directory, *trial_directories = map(Path, sys.argv[1:])
    disable_library_threads()
    detector = FaceDetector(Runtime())
    template_extractor = TemplateExtractor.load(load_model(matcher_directory), Runtime())
    thread_count = os.process_cpu_count() or 1
    trials = [load_trial(directory, detector, template_extractor, thread_count) for directory in trial_directories]
    write_bundled_model(fit_score_fusion(trials))


if __name__ == "__main__":
    main()
