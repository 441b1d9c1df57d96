"""Calibrate a gallery: run cases with known ground truth through the real search and decision, and fit thresholds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from demorphctl.calibration.alerts import (
    fit_identity_threshold,
    fit_morph_alert_thresholds,
    fit_non_mated_threshold,
    measure_alert_rate,
)
from demorphctl.calibration.fusion_weights import fit_fusion_weights
from demorphctl.calibration.links import fit_link_tails
from demorphctl.calibration.photos import PhotoSimulator, SimulatedPhoto
from demorphctl.calibration.simulation import CalibrationCase, CaseSimulator
from demorphctl.calibration.store import DEFAULT_FALSE_ALERT_RATE, DEFAULT_FALSE_LEAD_RATE, MIN_SUBJECTS, Calibration
from demorphctl.calibration.tails import supports_rate
from demorphctl.calibration.thresholds import fit_tail_scale, fit_thresholds, tabulate_tail_probabilities
from demorphctl.errors import InputError
from demorphctl.progress import Progress, ignore_progress
from demorphctl.search.fusion import ScoreFusion
from demorphctl.search.gallery import Gallery
from demorphctl.search.identification import Probe
from demorphctl.search.templates import Channel, TemplateExtractor
from demorphctl.threads import map_in_parallel

MIN_RATE = 0.0001
MAX_RATE = 0.5
_EXPECTED_ERRORS = 20
"""The numbers of morphs and of bona fide photos are chosen so that this many errors are expected at the target rate."""
_MAX_KEPT_PHOTOS = 2000
_MAX_MORPHS_PER_SUBJECT = 2
"""More morphs than this for each subject would mostly repeat the same non-mated comparisons."""


@dataclass(frozen=True)
class CalibrationSettings:
    false_lead_rate: float = DEFAULT_FALSE_LEAD_RATE
    false_alert_rate: float = DEFAULT_FALSE_ALERT_RATE
    seed: int = 0
    thread_count: int = 1
    progress: Progress = ignore_progress

    def __post_init__(self) -> None:
        for name, rate in (("false-lead", self.false_lead_rate), ("false-alert", self.false_alert_rate)):
            if not MIN_RATE <= rate <= MAX_RATE:
                raise InputError(
                    f"The {name} rate must be between {MIN_RATE:g} and {MAX_RATE:g}, not {rate:g}: for 1%, give 0.01."
                )


def calibrate_gallery(
    gallery: Gallery,
    template_extractor: TemplateExtractor,
    bundled_fusion: ScoreFusion,
    model_hashes: dict[str, str],
    settings: CalibrationSettings,
    bona_fide_probes: Iterable[Probe] = (),
    omitted_channel: Channel | None = None,
) -> Calibration:
    """Fit the fusion weights and all thresholds for `gallery`, without a workspace.

    `model_hashes` identifies the models in use, and is recorded in the result. If the gallery is too small for the
    false-lead rate, the result has no thresholds and is not `usable`. `omitted_channel` gets the weight 0, to
    measure what it is worth.
    """
    calibration = Calibration(
        false_lead_rate=settings.false_lead_rate,
        false_alert_rate=settings.false_alert_rate,
        supported_rate=1 / (len(gallery) + 1),
        seed=settings.seed,
        subjects=len(gallery),
        models=model_hashes,
    )
    if len(gallery) < MIN_SUBJECTS or not supports_rate(len(gallery), settings.false_lead_rate):
        return calibration

    photos = _PhotoSet(PhotoSimulator(gallery, template_extractor, bundled_fusion), len(gallery), settings)
    morphs = photos.morphs
    bona_fide_photos = photos.bona_fide_photos
    rng = np.random.default_rng([settings.seed, 2])
    weights = fit_fusion_weights(morphs, gallery, template_extractor, bundled_fusion, rng)
    calibration.fusion_weights = {name: 0 if name == omitted_channel else weight for name, weight in weights.items()}
    bundled_thresholds = bundled_fusion.similarity_thresholds
    alert_rate = settings.false_alert_rate
    calibration.similarity_thresholds = bundled_thresholds.model_copy(
        update={
            "identity_threshold": fit_identity_threshold(gallery, calibration.build_fusion(bundled_fusion), alert_rate),
            "non_mated_threshold": fit_non_mated_threshold(bona_fide_photos, gallery, bundled_thresholds, alert_rate),
        }
    )
    score_fusion = calibration.build_fusion(bundled_fusion)
    cases = _search_photos(photos, bona_fide_probes, gallery, score_fusion, settings)

    calibration.thresholds = fit_thresholds(cases, settings.false_lead_rate, score_fusion.similarity_thresholds)
    policy = calibration.build_policy(bundled_thresholds)
    calibration.chances = tabulate_tail_probabilities(cases, policy, len(gallery))
    calibration.tail_scale = fit_tail_scale(cases, policy)
    calibration.link_tails = fit_link_tails(morphs, gallery, score_fusion)
    calibration.similarity_thresholds = fit_morph_alert_thresholds(cases, policy, alert_rate)
    measured_alert_rate = measure_alert_rate(cases, calibration.build_policy(bundled_thresholds), alert_rate)
    for thresholds in calibration.thresholds.values():
        thresholds.false_alert_rate = measured_alert_rate
    return calibration


class _PhotoSet:
    """The simulated photos: enough morphs to measure the false-lead rate, and bona fide photos to measure both rates.

    The first photos of each kind are kept, to fit what the search of all photos depends on. The others are made as
    they are searched, so that a low rate costs time but no memory.
    """

    def __init__(self, simulator: PhotoSimulator, subject_count: int, settings: CalibrationSettings) -> None:
        self._simulator = simulator
        self._seed = settings.seed
        morph_count = math.ceil(_EXPECTED_ERRORS / settings.false_lead_rate)
        self._morph_count = min(morph_count, _MAX_MORPHS_PER_SUBJECT * subject_count)
        bona_fide_count = max(math.ceil(_EXPECTED_ERRORS / settings.false_alert_rate), self._morph_count // 2)
        self.indices = range(self._morph_count + min(bona_fide_count, subject_count))
        # One permutation is repeated, so that every subject is the applicant once before any is the applicant twice.
        self._applicants = np.random.default_rng(settings.seed).permutation(subject_count)
        self._kept_photos: dict[int, SimulatedPhoto] = {}
        morph_indices = self.indices[: self._morph_count][:_MAX_KEPT_PHOTOS]
        kept_indices = [*morph_indices, *self.indices[self._morph_count :][:_MAX_KEPT_PHOTOS]]
        photos = map_in_parallel(
            self.get_photo, kept_indices, settings.thread_count, settings.progress, "Simulating photos"
        )
        self._kept_photos = dict(zip(kept_indices, photos, strict=True))
        self.morphs = photos[: len(morph_indices)]
        self.bona_fide_photos = photos[len(morph_indices) :]
        self.is_complete = len(photos) == len(self.indices)

    def get_photo(self, index: int) -> SimulatedPhoto:
        if index in self._kept_photos:
            return self._kept_photos[index]
        applicant_index = int(self._applicants[index % len(self._applicants)])
        rng = np.random.default_rng([self._seed, index, 1])
        return self._simulator.simulate_photo(applicant_index, index < self._morph_count, rng)


def _search_photos(
    photos: _PhotoSet,
    bona_fide_probes: Iterable[Probe],
    gallery: Gallery,
    score_fusion: ScoreFusion,
    settings: CalibrationSettings,
) -> list[CalibrationCase]:
    simulator = CaseSimulator(gallery, score_fusion)

    def search_photo(index: int) -> list[CalibrationCase]:
        return simulator.simulate_cases(photos.get_photo(index))

    # Only networks, and the index scans of a large gallery, take long enough to benefit from threads.
    thread_count = 1 if photos.is_complete and not gallery.is_large else settings.thread_count
    simulated = map_in_parallel(search_photo, photos.indices, thread_count, settings.progress, "Calibrating")
    return list(chain.from_iterable(chain(simulated, map(simulator.score_real_photo, bona_fide_probes))))
