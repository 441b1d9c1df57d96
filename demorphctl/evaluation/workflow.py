"""The `evaluate` command: the paper's tables for a labelled morph set, and casework rates for a batch or a trial."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from demorphctl.errors import InputError
from demorphctl.evaluation.casework.ground_truth import score_verdicts
from demorphctl.evaluation.casework.lead_tables import add_lead_tables, add_summary_table
from demorphctl.evaluation.casework.rank_tables import add_rank_table
from demorphctl.evaluation.casework.subject_groups import Demographics, find_photos_by_subject, read_demographics
from demorphctl.evaluation.casework.trial import WITH_MANIFEST, run_trial
from demorphctl.evaluation.model_loader import ModelLoader
from demorphctl.evaluation.paper.morph_set import MIN_MORPH_SET_SUBJECTS, load_morph_set
from demorphctl.evaluation.paper.output_files import OutputFiles, find_output_files
from demorphctl.evaluation.paper.protocol import add_paper_tables, load_quality_meter
from demorphctl.evaluation.paper.trained_subjects import exclude_trained_subjects
from demorphctl.evaluation.results.document import EvaluationResults
from demorphctl.inputs.file_listing import escape_filename
from demorphctl.models.manifest import BUNDLED_DEMORPHER_NAMES
from demorphctl.progress import Progress, ignore_progress
from demorphctl.training.datasets import MorphDataset, read_dataset


@dataclass(frozen=True)
class EvaluationOptions:
    """The options of `demorphctl evaluate`, under the same names. An invalid combination raises `InputError`."""

    data: Path | None = None
    sources: Path | None = None
    models: Sequence[str] = ()
    outputs: Sequence[Path] = ()
    matchers: Sequence[str] = ()
    split: Literal["test", "all"] | None = None
    split_file: Path | None = None
    train_share: float = 0.6
    seed: int = 0
    limit: int = 500
    dropout: bool = False
    gallery: Path | None = None
    references: Path | None = None
    verdicts: Path | None = None
    truth: Path | None = None
    people: Path | None = None
    trial: Path | None = None

    def __post_init__(self) -> None:
        if (self.verdicts is None) != (self.truth is None):
            raise InputError("Give --verdicts and --truth together.")
        if (self.gallery is None) != (self.references is None):
            raise InputError("Give --gallery and --references together.")
        if self.outputs and (self.data is None or self.trial):
            raise InputError("--outputs needs the labelled set that the tool was run on, and takes no --trial.")
        if self.trial:
            if self.data or self.verdicts or self.gallery or self.models or len(self.matchers) > 1:
                raise InputError("--trial takes one --matcher, and no labelled set, --verdicts, --gallery or --model.")
            return
        if self.data is None and (self.verdicts is None or self.gallery or self.models or self.matchers):
            raise InputError("Name a labelled set to evaluate models on; or give only --verdicts and --truth.")
        if self.people and not (self.verdicts or self.gallery):
            raise InputError("--people groups the ranks and leads: give --gallery or --verdicts too.")

    @property
    def uses_test_split(self) -> bool:
        """Whether only the subjects that `train` holds out are evaluated.

        That is the default unless all models are bundled, because a user's model may have been trained on `data`.
        """
        if self.split:
            return self.split == "test"
        return bool(self.split_file) or any(name not in BUNDLED_DEMORPHER_NAMES.values() for name in self.models)

    @property
    def uses_bundled_models(self) -> bool:
        """Whether a bundled demorpher is evaluated, which is the default if no model and no outputs are given."""
        if not self.models:
            return not self.outputs
        return any(name in BUNDLED_DEMORPHER_NAMES.values() for name in self.models)


def run_evaluation(
    options: EvaluationOptions, loader: ModelLoader | None = None, progress: Progress = ignore_progress
) -> EvaluationResults:
    """Run each evaluation that `options` requests, and return the results. No file is written."""
    loader = loader or ModelLoader()
    results = EvaluationResults(title="Evaluation", settings={"seed": str(options.seed)})
    demographics = read_demographics(options.people) if options.people else {}
    # The lead tables come last in the output. They are computed first, so that an invalid input table is reported
    # before the slow evaluation of the demorphers.
    lead_results = EvaluationResults(title="Leads")
    if options.verdicts and options.truth:
        photos = score_verdicts(options.verdicts, options.truth)
        add_summary_table(lead_results, {"verdicts": photos})
        add_lead_tables(lead_results, photos, demographics, options.seed)
        results.settings |= {"verdicts": escape_filename(options.verdicts), "truth": escape_filename(options.truth)}
    if options.trial:
        embedder = loader.load_face_embedder(options.matchers, progress)
        photos_by_search = run_trial(options.trial, embedder, loader.runtime, options.seed)
        add_summary_table(lead_results, photos_by_search)
        add_lead_tables(lead_results, photos_by_search[WITH_MANIFEST], demographics, options.seed)
        results.settings |= {"trial": escape_filename(options.trial), "leads by group": WITH_MANIFEST}
        results.settings |= loader.describe_models()
    if options.data:
        _evaluate_demorphers(results, options, options.data, demographics, loader, progress)
    results.tables += lead_results.tables
    results.plots += lead_results.plots
    results.warnings += lead_results.warnings
    return results


def _evaluate_demorphers(
    results: EvaluationResults,
    options: EvaluationOptions,
    data_path: Path,
    demographics: Demographics,
    loader: ModelLoader,
    progress: Progress,
) -> None:
    """Add the paper's tables for the labelled set at `data_path`, and the rank table if `options` has a gallery."""
    whole_dataset = read_dataset(data_path.resolve(), options.sources)
    output_files = _find_labelled_output_files(options.outputs, whole_dataset)
    dataset, split_description = _select_evaluated_split(whole_dataset, options, results)
    gallery_paths = find_photos_by_subject(options.gallery) if options.gallery else {}
    reference_paths = find_photos_by_subject(options.references) if options.references else {}
    embedder = loader.load_face_embedder(options.matchers, progress)
    if options.dropout:
        demorphers = loader.load_dropout_demorphers(options.models, options.seed)
    elif options.outputs and not options.models:
        demorphers = {}
    else:
        demorphers = loader.load_demorphers(options.models)
    morph_set = load_morph_set(dataset, embedder, options.limit, options.seed)
    subject_count = len(set(morph_set.source_embeddings.subject_ids))
    results.settings |= {
        "data": escape_filename(data_path),
        "split": split_description,
        "morphs": f"{len(morph_set.samples)}, of {subject_count} people; at most {options.limit} a method",
        "dropout": "on" if options.dropout else "off",
    }
    if options.outputs:
        results.settings["outputs"] = ", ".join(map(escape_filename, options.outputs))
    results.settings |= loader.describe_models()
    if options.gallery:
        gallery = embedder.embed_portraits("Reading the gallery", gallery_paths)
        add_rank_table(results, morph_set, demorphers, gallery, reference_paths, demographics, embedder)
    add_paper_tables(results, morph_set, demorphers, embedder, load_quality_meter(results), output_files)
    results.warnings += embedder.get_warnings()


def _find_labelled_output_files(directories: Sequence[Path], dataset: MorphDataset) -> dict[str, OutputFiles]:
    """Return the outputs in each of `directories`, under a label that no model can have."""
    output_files = {}
    for directory in directories:
        label = f"{escape_filename(directory.resolve().name)} (files)"
        if label in output_files:
            raise InputError(f"Two directories of --outputs have the label {label!r}: rename one.")
        output_files[label] = find_output_files(directory, [morph.path for morph in dataset.morphs])
    return output_files


def _select_evaluated_split(
    dataset: MorphDataset, options: EvaluationOptions, results: EvaluationResults
) -> tuple[MorphDataset, str]:
    """Return the part of `dataset` to evaluate, and its description. Warn in `results` of excluded people."""
    selected = dataset
    description = _describe_split(options)
    if options.uses_test_split:
        _, selected = dataset.split(options.seed, options.train_share, options.split_file)
    if options.split is None and options.uses_bundled_models:
        subject_count = len(selected.portraits)
        selected = exclude_trained_subjects(selected)
        if excluded_count := subject_count - len(selected.portraits):
            description += f", less {excluded_count} whom the bundled models were trained on"
            results.warnings.append(
                f"People left out, because their files are numbered as those of the London set that the bundled "
                f"models were trained on: {excluded_count}. --split all keeps them."
            )
    is_too_small = len(selected.portraits) < MIN_MORPH_SET_SUBJECTS or (dataset.morphs and not selected.morphs)
    if is_too_small and len(selected.portraits) < len(dataset.portraits):
        raise InputError(
            f"Too few people are held out ({len(selected.portraits)}, with {len(selected.morphs)} morphs); "
            "if the models were not trained on this set, give --split all."
        )
    return selected, description


def _describe_split(options: EvaluationOptions) -> str:
    if not options.uses_test_split:
        return "all people"
    if options.split_file:
        return f"the people left after those in {escape_filename(options.split_file)} for training"
    return f"the people left after {options.train_share:.0%} for training"
