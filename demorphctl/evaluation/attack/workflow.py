"""The `map` command: morphing attack potential from score files or from images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from demorphctl.errors import InputError
from demorphctl.evaluation.attack.detector_scores import MorphDetectorScores, read_morph_scores
from demorphctl.evaluation.attack.potential_tables import add_potential_tables, write_matrix_files
from demorphctl.evaluation.attack.score_files import RecognitionSystem, read_systems, write_systems
from demorphctl.evaluation.metrics.attack_potential import Reading
from demorphctl.evaluation.results.document import EvaluationResults
from demorphctl.progress import Progress, ignore_progress


@dataclass(frozen=True)
class AttackPotentialOptions:
    """The options of `demorphctl map`, under the same names. An invalid combination raises `InputError`."""

    scores: Path | None = None
    systems: Path | None = None
    morphs: Path | None = None
    sources: Path | None = None
    probes: Path | None = None
    matchers: Sequence[str] = ()
    far: float = 0.001
    reading: Reading = "joint"
    row_weights: Sequence[float] | None = None
    column_weights: Sequence[float] | None = None
    mad_morphs: Path | None = None
    mad_bona_fide: Path | None = None
    mad_threshold: float | None = None
    device: str | None = None
    jobs: int | None = None

    def __post_init__(self) -> None:
        has_detector_option = self.mad_morphs or self.mad_bona_fide or self.mad_threshold is not None
        if has_detector_option and not (self.mad_morphs and self.mad_bona_fide):
            raise InputError("Give --mad-morphs and --mad-bona-fide together.")
        uses_score_files = self.scores and self.systems and not (self.morphs or self.probes or self.matchers)
        uses_images = self.morphs and self.probes and not (self.scores or self.systems)
        if not (uses_score_files or uses_images):
            raise InputError("Give either --scores and --systems, or --morphs, --probes and any matchers.")


def run_attack_potential(
    options: AttackPotentialOptions, output_directory: Path, progress: Progress = ignore_progress
) -> EvaluationResults:
    """Compute the attack potential, and write MAP.txt and MAPCount.txt to `output_directory`.

    Scores that are computed from images are also written, as score files in the subdirectory `scores`.
    """
    detector_scores = None
    if options.mad_morphs and options.mad_bona_fide:
        detector_scores = MorphDetectorScores(
            read_morph_scores(options.mad_morphs), read_morph_scores(options.mad_bona_fide), options.mad_threshold
        )
    results = EvaluationResults(title="Morphing attack potential")
    if options.scores and options.systems:
        systems = read_systems(options.scores, options.systems)
    else:
        systems = _score_images(results, options, output_directory, progress)
    add_potential_tables(
        results, systems, options.reading, options.row_weights, options.column_weights, detector_scores
    )
    write_matrix_files(results, output_directory)
    return results


def _score_images(
    results: EvaluationResults, options: AttackPotentialOptions, output_directory: Path, progress: Progress
) -> list[RecognitionSystem]:
    # Imported here because they load the model runtimes, which score files do not need.
    from demorphctl.evaluation.attack.image_scoring import read_morph_files, score_morph_files
    from demorphctl.evaluation.casework.subject_groups import find_photos_by_subject
    from demorphctl.evaluation.model_loader import ModelLoader

    assert options.morphs is not None
    assert options.probes is not None
    probe_paths = find_photos_by_subject(options.probes)
    morph_files = read_morph_files(options.morphs, options.sources, probe_paths)
    output_directory.mkdir(parents=True, exist_ok=True)  # An unwritable directory fails before the slow scoring.
    loader = ModelLoader(options.device, options.jobs)
    embedder = loader.load_face_embedder(options.matchers, progress)
    systems = score_morph_files(results, morph_files, probe_paths, options.far, embedder)
    results.settings |= loader.describe_models()
    write_systems(systems, output_directory / "scores")
    return systems
