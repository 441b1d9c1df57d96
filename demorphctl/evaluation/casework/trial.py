"""`evaluate --trial`: enrolment, calibration and the worker's analysis of each photo, all in memory.

A trial is a benchmark dataset: a directory with `gallery/`, `manifest.csv` and `truth.csv`, as docs/accuracy.md
describes it.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from demorphctl.calibration.procedure import MAX_RATE, CalibrationSettings, calibrate_gallery
from demorphctl.calibration.store import DEFAULT_FALSE_LEAD_RATE
from demorphctl.cases.pipeline import AnalysisContext, DetectedProbe, analyze_photo, extract_probes
from demorphctl.decision.policy import DecisionPolicy
from demorphctl.errors import InputError, UnusablePhotoError
from demorphctl.evaluation.casework.ground_truth import GroundTruth, ScoredPhoto, read_ground_truth
from demorphctl.evaluation.face_embedder import FaceEmbedder
from demorphctl.faces.detector import FaceDetector
from demorphctl.faces.embedding import EmbeddingModel
from demorphctl.faces.face import AlignedFace
from demorphctl.gallery.sources import find_portrait_sources
from demorphctl.inputs.decoding import read_image
from demorphctl.inputs.photo_files import read_photo_bytes
from demorphctl.inputs.tabular.photo_tables import ManifestEntry, read_batch_manifest
from demorphctl.models.runtime import Runtime
from demorphctl.progress import Progress, ignore_progress
from demorphctl.search.fusion import ScoreFusion
from demorphctl.search.gallery import Gallery
from demorphctl.search.identification import Probe
from demorphctl.search.index import select_top_indices
from demorphctl.search.templates import TEMPLATE_DTYPE, TemplateExtractor
from demorphctl.threads import map_in_parallel

# The names of the three searches, which are the columns of the summary table.
PLAIN_SEARCH = "plain face search"
PHOTOS_ONLY = "photos only"
WITH_MANIFEST = "with the manifest"


@dataclass(frozen=True)
class ProbeCache:
    """Memoizes `extract_probes` by the image's hash, because each photo of a trial is analyzed several times."""

    detector: FaceDetector
    template_extractor: TemplateExtractor
    _probes_by_hash: dict[bytes, list[DetectedProbe]] = field(default_factory=dict)

    def extract_probes(self, image_data: bytes) -> list[DetectedProbe]:
        key = hashlib.sha256(image_data).digest()
        if key not in self._probes_by_hash:
            self._probes_by_hash[key] = extract_probes(self.detector, self.template_extractor, image_data)
        return self._probes_by_hash[key]

    def read_single_probe(self, path: Path) -> Probe | None:
        """Return the probe of the image file at `path`, or None unless it has exactly one usable face."""
        try:
            faces = self.extract_probes(read_photo_bytes(path))
        except UnusablePhotoError:
            return None
        return faces[0].probe if len(faces) == 1 else None


@dataclass(frozen=True)
class TrialCase:
    """One photo of a trial. `photo` and `live_capture` are None unless the file has exactly one usable face."""

    truth: GroundTruth
    entry: ManifestEntry
    photo: Probe | None
    live_capture: Probe | None

    @property
    def claimed_subject_id(self) -> str | None:
        return self.entry.applicant


@dataclass(frozen=True)
class LoadedTrial:
    gallery: Gallery
    cases: list[TrialCase]
    probe_cache: ProbeCache


def run_trial(
    trial_directory: Path, embedder: FaceEmbedder, runtime: Runtime, seed: int
) -> dict[str, Sequence[ScoredPhoto]]:
    """Run the three searches with the one matcher of `embedder`, and return the scored photos by search name."""
    (matcher,) = embedder.embedding_models.values()
    template_extractor = TemplateExtractor.from_matcher(matcher, runtime)
    score_fusion = ScoreFusion.load_bundled()
    trial = load_trial(trial_directory, embedder.detector, template_extractor, embedder.thread_count, embedder.progress)
    settings = CalibrationSettings(
        _choose_false_lead_rate(len(trial.gallery)),
        seed=seed,
        thread_count=embedder.thread_count,
        progress=embedder.progress,
    )
    calibration = calibrate_gallery(trial.gallery, template_extractor, score_fusion, {}, settings)
    score_fusion = calibration.build_fusion(score_fusion)
    policy = calibration.build_policy(score_fusion.similarity_thresholds)
    return {
        PLAIN_SEARCH: run_plain_search(trial, matcher, embedder.thread_count, embedder.progress),
        PHOTOS_ONLY: analyze_trial(trial, score_fusion, policy, use_manifest=False),
        WITH_MANIFEST: analyze_trial(trial, score_fusion, policy, use_manifest=True),
    }


def load_trial(
    trial_directory: Path,
    detector: FaceDetector,
    template_extractor: TemplateExtractor,
    thread_count: int = 1,
    progress: Progress = ignore_progress,
) -> LoadedTrial:
    """Enrol the gallery in `trial_directory`, and extract the probes of the photos that its truth.csv lists."""
    truths = read_ground_truth(trial_directory / "truth.csv")
    entries_by_filename = {entry.path.name: entry for entry in read_batch_manifest(trial_directory / "manifest.csv")}
    for truth in truths:
        if truth.filename not in entries_by_filename:
            raise InputError(f"{truth.file} is in the trial's truth.csv but not in its manifest.csv: add it.")
    gallery = _enrol_gallery(trial_directory / "gallery", detector, template_extractor, thread_count, progress)

    entries = [entries_by_filename[truth.filename] for truth in truths]
    paths = sorted({path for entry in entries for path in (entry.path, entry.live_capture) if path})
    probe_cache = ProbeCache(detector, template_extractor)
    probes = map_in_parallel(probe_cache.read_single_probe, paths, thread_count, progress, "Reading photos")
    probes_by_path = dict(zip(paths, probes, strict=True))
    cases = []
    for truth, entry in zip(truths, entries, strict=True):
        live_capture = probes_by_path[entry.live_capture] if entry.live_capture else None
        cases.append(TrialCase(truth, entry, probes_by_path[entry.path], live_capture))
    return LoadedTrial(gallery, cases, probe_cache)


def analyze_trial(
    trial: LoadedTrial, score_fusion: ScoreFusion, policy: DecisionPolicy, *, use_manifest: bool
) -> list[ScoredPhoto]:
    """Decide each case with the worker's `analyze_photo`. `use_manifest` gives it the claimed id and live capture."""
    context = AnalysisContext(trial.probe_cache.extract_probes, trial.gallery, score_fusion, policy)
    return [_analyze_case(context, case, use_manifest) for case in trial.cases]


def run_plain_search(
    trial: LoadedTrial, matcher: EmbeddingModel, thread_count: int = 1, progress: Progress = ignore_progress
) -> Sequence[ScoredPhoto]:
    """Run the baseline: the candidates are the two subjects nearest to the photo by the cosine of `matcher`.

    It has no thresholds, so it gives no leads.
    """
    gallery = trial.gallery

    def embed_portrait(row: int) -> np.ndarray:
        return matcher.embed(gallery.load_face(row))

    rows = gallery.sample_rows(len(gallery)).tolist()
    embeddings = np.array(map_in_parallel(embed_portrait, rows, thread_count, progress, "Plain search"))
    photos = []
    for case in trial.cases:
        if case.photo is None:
            photos.append(ScoredPhoto(case.truth))
            continue
        similarities = embeddings @ matcher.embed(case.photo.face)
        scores = {
            gallery.get_subject_id(index): float(similarities[index]) for index in select_top_indices(similarities, 2)
        }
        photos.append(ScoredPhoto(case.truth, is_processed=True, candidate_scores=scores))
    return photos


def _analyze_case(context: AnalysisContext, case: TrialCase, use_manifest: bool) -> ScoredPhoto:
    live_capture_path = case.entry.live_capture if use_manifest else None
    claimed_id = case.claimed_subject_id if use_manifest else None
    try:
        photo = read_photo_bytes(case.entry.path)
        live_capture = read_photo_bytes(live_capture_path) if live_capture_path else None
    except UnusablePhotoError:
        return ScoredPhoto(case.truth)
    return ScoredPhoto.from_decision(case.truth, analyze_photo(context, photo, live_capture, claimed_id).decision)


def _choose_false_lead_rate(subject_count: int) -> float:
    """Return the default rate, or the lowest whole percentage that a gallery of `subject_count` can calibrate."""
    lowest_rate = math.ceil(100 / (subject_count + 1)) / 100
    return max(DEFAULT_FALSE_LEAD_RATE, min(MAX_RATE, lowest_rate))


def _enrol_gallery(
    gallery_directory: Path,
    detector: FaceDetector,
    template_extractor: TemplateExtractor,
    thread_count: int,
    progress: Progress,
) -> Gallery:
    """Build a gallery from the usable portraits in `gallery_directory`, whose file stems are the subject ids."""

    def enrol_portrait(path: Path) -> tuple[np.ndarray, bytes] | None:
        """Return the template and the face in the formats that a workspace stores, so that the scores are equal."""
        try:
            face = detector.detect_single_face(read_image(path)).face
        except UnusablePhotoError:
            return None
        return template_extractor.extract_template(face).astype(TEMPLATE_DTYPE), face.to_bytes()

    sources = sorted(find_portrait_sources([gallery_directory], "stem").files, key=lambda source: source.subject)
    enrolments = map_in_parallel(
        enrol_portrait, [source.path for source in sources], thread_count, progress, "Enrolling"
    )
    portraits = [
        (source.subject, *enrolment) for source, enrolment in zip(sources, enrolments, strict=True) if enrolment
    ]
    if not portraits:
        raise InputError(f"{gallery_directory} holds no usable portrait: check the trial's directory.")
    subject_ids, templates, encoded_faces = zip(*portraits, strict=True)
    return Gallery(
        np.array(subject_ids),
        np.array(templates),
        template_extractor.layout,
        lambda row: AlignedFace.from_bytes(encoded_faces[row]),
    )
