"""Measure how different a demorpher's two faces are, what that costs, and how well its hidden face identifies.

    python -m benchmarks.demorpher_figures separation --output DIR [--trial LONDON_TRIAL]
    python -m benchmarks.demorpher_figures axis --output DIR
    python -m benchmarks.demorpher_figures ranks --output DIR --trial TRIAL
    python -m benchmarks.demorpher_figures sheets --output DIR --trial DEV_TRIAL

DEMORPHCTL_TEST_DATA holds the London set, the training pool and both matchers. The judge is edgeface-xs, which takes
part in no loss. Tables are printed as Markdown, and DIR gets them as JSON, CSV and HTML with their plots.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.reconstruction import build_trial_dataset, format_markdown_table, load_gallery_embeddings
from demorphctl.cli.console import print_message, show_progress_bars
from demorphctl.dcgan.loading import AnyDemorpher
from demorphctl.dcgan.standard import StandardDemorpher
from demorphctl.demorphing.contact_sheet import render_contact_sheet
from demorphctl.errors import DemorphError, InputError
from demorphctl.evaluation.casework.rank_tables import PHOTO_PROBE_LABEL, add_rank_table
from demorphctl.evaluation.casework.subject_groups import find_photos_by_subject
from demorphctl.evaluation.face_embedder import FaceEmbedder
from demorphctl.evaluation.metrics import rates
from demorphctl.evaluation.metrics.bootstrap import resample_subjects
from demorphctl.evaluation.model_loader import ModelLoader
from demorphctl.evaluation.paper.baselines import measure_copy_baseline
from demorphctl.evaluation.paper.match_tables import estimate_true_match_rate
from demorphctl.evaluation.paper.measurements import DemorpherOutput, IdentityScores, measure_outputs
from demorphctl.evaluation.paper.morph_set import MORPH_METHODS, MorphSample, MorphSet, load_morph_set, sample_indices
from demorphctl.evaluation.results.document import Estimate, EvaluationResults, Plot
from demorphctl.evaluation.results.writing import write_results
from demorphctl.faces.face import CROP_SIZE, AlignedFace
from demorphctl.faces.regions import replace_background
from demorphctl.inputs.generated_images import encode_generated_image
from demorphctl.inputs.tabular.table_io import read_table
from demorphctl.models.manifest import Mode
from demorphctl.morphs.blend import morph_faces
from demorphctl.training.datasets import MorphDataset

REPOSITORY_DIRECTORY = Path(__file__).resolve().parents[1]
SHEET_CASE_COUNT = 24
SHEET_ROW_COUNT = 6
SHEET_TITLES = ("photo", "face 1 (generated)", "face 2 (generated)", "applicant", "hidden (generated)", "hidden person")
_POOL_DEV_SPLIT = 1


@dataclass(frozen=True)
class Benchmark:
    options: argparse.Namespace
    data_directory: Path
    embedder: FaceEmbedder
    """It has one matcher."""
    demorphers: dict[str, AnyDemorpher]
    results: EvaluationResults

    def select_demorphers(self, mode: Mode) -> dict[str, AnyDemorpher]:
        demorphers = {label: demorpher for label, demorpher in self.demorphers.items() if mode in demorpher.modes}
        if not demorphers:
            raise InputError(f"This needs a {mode} model, and no --model is one.")
        return demorphers

    def embed_face(self, face: AlignedFace) -> np.ndarray:
        (embedding,) = self.embedder.embed_face(face).values()
        return embedding


def measure_separation(benchmark: Benchmark) -> None:
    """Add the distance, similarity and TMR of the two faces at each separation, on the London set."""
    options = benchmark.options
    morph_set = load_morph_set(build_london_dataset(benchmark), benchmark.embedder, options.limit or 1000, options.seed)
    benchmark.results.settings["morphs"] = f"{len(morph_set.samples)}, of {len(morph_set.source_faces)} people"
    baseline = measure_copy_baseline("reference-free", morph_set, benchmark.embedder, meter=None)
    (baseline_scores,) = baseline.identity_scores.values()
    table = benchmark.results.ensure_table("separation", "The two faces, by separation")
    table.add_row(
        {"model": baseline.label, "separation": ""}, estimate_figures(baseline_scores, baseline_scores, morph_set)
    )
    plots = {
        measure: benchmark.results.add_plot(Plot(title=measure, x_label="separation", y_label=measure))
        for measure in table.rows[0].figures
    }
    for label, demorpher in benchmark.select_demorphers("reference-free").items():
        if not isinstance(demorpher, StandardDemorpher):
            scores = score_two_faces(benchmark, morph_set, demorpher)
            table.add_row({"model": label, "separation": "fixed"}, estimate_figures(scores, baseline_scores, morph_set))
            continue
        separations = sorted({*options.separations, demorpher.default_separation})
        for separation in separations:
            scores = score_two_faces(benchmark, morph_set, demorpher, separation=separation)
            suffix = " (default)" if separation == demorpher.default_separation else ""
            keys = {"model": label, "separation": f"{separation:g}{suffix}"}
            table.add_row(keys, estimate_figures(scores, baseline_scores, morph_set))
        for measure, plot in plots.items():
            values = [row.figures[measure].value for row in table.rows[-len(separations) :]]
            plot.add_line(label, separations, np.array(values, float))
    benchmark.results.plots = [plot for plot in plots.values() if plot.lines]


def build_london_dataset(benchmark: Benchmark) -> MorphDataset:
    """Return the morphs of `--trial` or, without it, the portraits of the `dev` people, on whom choices are made."""
    london_directory = benchmark.data_directory / "data" / "frll"
    portrait_directory = london_directory / "neutral_front"
    if benchmark.options.trial:
        return build_trial_dataset(benchmark.options.trial, portrait_directory, benchmark.options.limit)
    rows = read_table(london_directory / "people.csv", ["id", "split"])
    return MorphDataset(
        {row["id"]: [portrait_directory / f"{row['id']}.jpg"] for row in rows if row["split"] == "dev"}, []
    )


def score_two_faces(benchmark: Benchmark, morph_set: MorphSet, demorpher: AnyDemorpher, **options) -> IdentityScores:
    def generate_outputs(_sample: MorphSample, morph: AlignedFace) -> list[DemorpherOutput]:
        crops = demorpher.reconstruct(morph, **options)
        return [DemorpherOutput(crop, benchmark.embedder.fit_reconstructed_face(crop)) for crop in crops]

    measurements = measure_outputs(
        str(options), "reference-free", generate_outputs, morph_set, benchmark.embedder, None
    )
    (scores,) = measurements.identity_scores.values()
    return scores


def estimate_figures(scores: IdentityScores, baseline: IdentityScores, morph_set: MorphSet) -> dict[str, Estimate]:
    weights = morph_set.weights
    gains = scores.mean_genuine_scores - baseline.mean_genuine_scores
    return {
        "distance between the faces": Estimate.from_values(rates.compute_mean(scores.output_distances, weights)),
        "similarity, less the morph's": Estimate.from_values(rates.compute_mean(gains, weights)),
        "TMR at 10% FMR": estimate_true_match_rate(scores.genuine_scores, scores.impostor_scores, weights, 0.1),
        "with the authors' impostor": estimate_true_match_rate(
            scores.genuine_scores, scores.other_contributor_scores, weights, 0.1
        ),
    }


def measure_axis(benchmark: Benchmark) -> None:
    """Add the mean absolute cosine between each model's axis and the true difference, in MobileFaceNet's space.

    The morphs are even ones of random pairs of the pool's `dev` people, half of them splices and half blends.
    """
    demorphers = benchmark.select_demorphers("reference-free")
    crops = load_pool_dev_crops(benchmark.data_directory / "data" / "pool" / "pool.npz")
    rng = np.random.default_rng(benchmark.options.seed)
    pair_count = (benchmark.options.limit or 2048) // len(MORPH_METHODS)
    pairs = [tuple(rng.choice(len(crops), 2, replace=False).tolist()) for _ in range(pair_count)]
    detector = benchmark.embedder.detector
    faces = {index: detector.fit_landmarks(crops[index]) for index in np.unique(pairs)}
    embeddings = {index: benchmark.embed_face(face) for index, face in faces.items()}

    def correlate_axes(case: tuple[str, tuple[int, int]]) -> dict[tuple[str, str], float]:
        method, (first, second) = case
        morph = detector.fit_landmarks(morph_faces(faces[first], faces[second], MORPH_METHODS[method]).pixels)
        axes = {}
        for label, demorpher in demorphers.items():
            drawn = [benchmark.embed_face(detector.fit_landmarks(crop)) for crop in demorpher.reconstruct(morph)]
            axes[label, "between the drawn faces"] = drawn[1] - drawn[0]
            if isinstance(demorpher, StandardDemorpher):  # The first channel is in MobileFaceNet's space.
                axes[label, "of the encoder"] = demorpher.encode_photo(morph).conditioning.embeddings[0, 2, :128]
        difference = embeddings[second] - embeddings[first]
        return {
            key: abs(axis @ difference) / np.linalg.norm(axis) / np.linalg.norm(difference)
            for key, axis in axes.items()
        }

    cases = [(method, pair) for method in MORPH_METHODS for pair in pairs]
    correlations = benchmark.embedder.map_items("Axes", correlate_axes, cases)
    weights = resample_subjects([tuple(map(str, pair)) for _, pair in cases], benchmark.options.seed)
    masks = {name: np.array([name in ("all", method) for method, _ in cases]) for name in ("all", *MORPH_METHODS)}
    benchmark.results.settings["morphs"] = f"{len(cases)}, of {len(faces)} people"
    table = benchmark.results.ensure_table("axis", "Axis correlation")
    for label, axis_name in correlations[0]:
        values = np.array([case[label, axis_name] for case in correlations])
        estimates = {
            name: Estimate.from_values(rates.compute_mean(values[mask], weights[:, mask]))
            for name, mask in masks.items()
        }
        table.add_row({"model": label, "axis": axis_name}, estimates)


def load_pool_dev_crops(pool_path: Path) -> list[np.ndarray]:
    """Return the first aligned crop of each `dev` person."""
    with np.load(pool_path) as pool:
        data = pool["data"]
        offsets = pool["offsets"]
        _, first_rows = np.unique(pool["subject"], return_index=True)
        rows = first_rows[pool["split"][first_rows] == _POOL_DEV_SPLIT]
    images = (Image.open(io.BytesIO(data[offsets[row] : offsets[row + 1]].tobytes())) for row in rows)
    return [np.array(image.convert("RGB").resize((CROP_SIZE, CROP_SIZE))) for image in images]


def load_trial_samples(benchmark: Benchmark, limit: int | None) -> tuple[list[MorphSample], dict[str, Sequence[Path]]]:
    """Return seeded morphs whose hidden person is enrolled and whose applicant has a photo, and those photos.

    An applicant's photo is the live capture if there is one, and otherwise the enrolled portrait.
    """
    trial_directory = benchmark.options.trial
    if trial_directory is None:
        raise InputError("Give --trial.")
    portraits = find_photos_by_subject(trial_directory / "gallery")
    references = portraits | {path.stem: [path] for path in (trial_directory / "live").glob("*.jpg")}
    rows = read_table(trial_directory / "truth.csv", ["file", "condition", "applicant"], ["hidden"])
    rows = [row for row in rows if row["hidden"] in portraits and row["applicant"] in references]
    rows = [rows[index] for index in sample_indices(len(rows), limit or len(rows), benchmark.options.seed)]
    paths = [trial_directory / "flagged" / row["file"] for row in rows]
    faces = benchmark.embedder.map_items("Reading morphs", benchmark.embedder.read_face, paths)
    samples = [
        MorphSample(index, row["condition"], (row["applicant"], row["hidden"]), face, (0, 0), path)
        for index, (row, face, path) in enumerate(zip(rows, faces, paths, strict=True))
    ]
    return samples, references


def measure_ranks(benchmark: Benchmark) -> None:
    """Add the hidden person's rank for the hidden face alone and for the photo, and the ratio of their rank-1 rates."""
    options = benchmark.options
    results = benchmark.results
    demorphers = benchmark.select_demorphers("differential")
    samples, references = load_trial_samples(benchmark, options.limit)
    gallery = load_gallery_embeddings(options.trial / "gallery", benchmark.embedder, options.output)
    morph_set = MorphSet(samples, [], gallery, options.seed)
    add_rank_table(results, morph_set, demorphers, gallery, references, {}, benchmark.embedder)
    rank_one = {
        row.keys["probe"]: row.figures["rank 1"].value for row in results["ranks"].rows if row.keys["by"] == "all"
    }
    table = results.ensure_table("ratio", "Rank 1 of the hidden face, as a multiple of the photo's")
    for label in demorphers:
        table.add_row(
            {"model": label}, {"ratio": Estimate.from_values(rank_one[label] / (rank_one[PHOTO_PROBE_LABEL] or np.nan))}
        )


def write_sheets(benchmark: Benchmark) -> None:
    """Write seeded cases as contact sheets, with the first model of each mode, and print their paths."""
    reference_free, *_ = benchmark.select_demorphers("reference-free").values()
    differential, *_ = benchmark.select_demorphers("differential").values()
    samples, references = load_trial_samples(benchmark, benchmark.options.limit or SHEET_CASE_COUNT)
    rows = []
    for sample in samples:
        applicant, hidden = (benchmark.embedder.read_face(references[name][0]) for name in sample.subject_ids)
        if sample.morph and applicant and hidden:
            drawn = benchmark.embedder.detector.fit_landmarks(differential.reconstruct(sample.morph, applicant)[0])
            faces = reference_free.reconstruct(sample.morph)
            rows.append([sample.morph.pixels, *faces, applicant.pixels, replace_background(drawn), hidden.pixels])
    for number, start in enumerate(range(0, len(rows), SHEET_ROW_COUNT), 1):
        path = benchmark.options.output / f"sheet-{number}.jpg"
        path.write_bytes(
            encode_generated_image(render_contact_sheet(SHEET_TITLES, rows[start : start + SHEET_ROW_COUNT]))
        )
        print(path)


MEASUREMENTS = {"separation": measure_separation, "axis": measure_axis, "ranks": measure_ranks, "sheets": write_sheets}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("--output", type=Path, required=True, help="a directory outside the repository")
    parser.add_argument("--trial", type=Path, help="a directory with flagged/, gallery/ and truth.csv")
    parser.add_argument("--model", action="append", default=[], help="a directory; may be repeated; default: bundled")
    parser.add_argument(
        "--separations", type=float, nargs="*", default=[0.2, 0.4, 0.7, 0.9], help="besides the default"
    )
    parser.add_argument("--limit", type=int, help="a seeded sample of this many morphs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    if options.output.resolve().is_relative_to(REPOSITORY_DIRECTORY):
        parser.error("--output gets images and embeddings of real people, so it must be outside the repository")
    return options


def main() -> None:
    options = parse_arguments()
    if not os.environ.get("DEMORPHCTL_TEST_DATA"):
        print("Skipped: DEMORPHCTL_TEST_DATA is not set.")
        return
    data_directory = Path(os.environ["DEMORPHCTL_TEST_DATA"])
    matcher_directory = (
        data_directory / "models" / ("mobilefacenet" if options.measurement == "axis" else "edgeface-xs")
    )
    options.output.mkdir(parents=True, exist_ok=True)
    results = EvaluationResults(title=f"Demorpher benchmark: {options.measurement}")
    loader = ModelLoader(jobs=options.jobs)
    with show_progress_bars() as progress:
        embedder = loader.load_face_embedder([str(matcher_directory)], progress)
        demorphers = loader.load_demorphers(options.model)
        results.settings = {"seed": str(options.seed)} | loader.describe_models()
        MEASUREMENTS[options.measurement](Benchmark(options, data_directory, embedder, demorphers, results))
    for warning in embedder.get_warnings():
        print_message(warning)
    if results.tables:
        print(*(f"- {name}: {value}" for name, value in results.settings.items()), "", sep="\n")
        print(*map(format_markdown_table, results.tables), sep="\n")
        print_message(f"Tables and plots: {write_results(results, options.output, options.measurement)}")


if __name__ == "__main__":
    try:
        main()
    except DemorphError as error:
        sys.exit(str(error))
