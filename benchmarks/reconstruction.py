"""Measure how well the demorphers separate the two contributors of a trial's morphs.

    python -m benchmarks.reconstruction TRIAL --matcher dlib [--matcher DIR] [--tables]

TRIAL holds flagged/, gallery/, live/ and truth.csv. The true faces are the London set's neutral photos, under
DEMORPHCTL_TEST_DATA. Use a matcher that was not in the models' training loss. The output is Markdown.
"""

import argparse
import hashlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from demorphctl.cli.console import print_message, show_progress_bars
from demorphctl.errors import DemorphError
from demorphctl.evaluation.casework.rank_tables import PHOTO_PROBE_LABEL, add_rank_table
from demorphctl.evaluation.casework.subject_groups import find_photos_by_subject, read_demographics
from demorphctl.evaluation.face_embedder import FaceEmbedder, PortraitEmbeddings
from demorphctl.evaluation.model_loader import ModelLoader
from demorphctl.evaluation.paper.morph_set import load_morph_set, sample_indices
from demorphctl.evaluation.paper.protocol import add_paper_tables, load_quality_meter
from demorphctl.evaluation.results.document import EvaluationResults, ResultTable
from demorphctl.evaluation.results.writing import write_results
from demorphctl.files import hash_file, open_atomic
from demorphctl.inputs.tabular.table_io import read_table
from demorphctl.training.datasets import LabelledMorph, MorphDataset

RANK_ONE_GOAL = 0.85


def build_trial_dataset(trial_directory: Path, neutral_directory: Path, limit: int | None) -> MorphDataset:
    rows = [
        row
        for row in read_table(trial_directory / "truth.csv", ["file", "condition", "applicant"], ["hidden"])
        if row["hidden"]
    ]
    morphs = []
    for row in (rows[index] for index in sample_indices(len(rows), limit or len(rows), 0)):
        subject_ids = row["applicant"], row["hidden"]
        sources = neutral_directory / f"{subject_ids[0]}.jpg", neutral_directory / f"{subject_ids[1]}.jpg"
        morphs.append(LabelledMorph(trial_directory / "flagged" / row["file"], row["condition"], subject_ids, sources))
    return MorphDataset({}, morphs)


def load_gallery_embeddings(
    gallery_directory: Path, embedder: FaceEmbedder, cache_directory: Path | None
) -> PortraitEmbeddings:
    """Embed the gallery. The cache key covers portraits and matchers: clear the cache if the detector changes."""
    photos = find_photos_by_subject(gallery_directory)
    if cache_directory is None:
        return embedder.embed_portraits("Reading the gallery", photos)
    contents = [(subject_id, hash_file(path)) for subject_id, paths in photos.items() for path in paths]
    matchers = sorted((name, matcher.model.sha256) for name, matcher in embedder.embedding_models.items())
    cache_path = cache_directory / f"gallery-{hashlib.sha256(repr((contents, matchers)).encode()).hexdigest()[:16]}.npz"
    if not cache_path.exists():
        gallery = embedder.embed_portraits("Reading the gallery", photos)
        cache_directory.mkdir(parents=True, exist_ok=True)
        with open_atomic(cache_path) as stream:
            np.savez(stream, gallery.subject_ids, **gallery.embeddings)
    with np.load(cache_path) as stored:
        return PortraitEmbeddings(stored["arr_0"], {name: stored[name] for name in embedder.embedding_models})


def select_pooled_rows(table: ResultTable) -> ResultTable:
    """Return `table` with only the rows that pool all morphing methods, if it has any."""
    rows = [row for row in table.rows if row.keys.get("method", "all") == "all" and row.keys.get("by") != "method"]
    return table.model_copy(update={"rows": rows or table.rows})


def format_markdown_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(re.sub(r"([\\|<])", r"\\\1", cell) for cell in cells) + " |"


def format_markdown_table(table: ResultTable) -> str:
    header = [f"### {table.title}", "", format_markdown_row(table.columns), "|---" * len(table.columns) + "|"]
    return "\n".join([*header, *map(format_markdown_row, table.iter_formatted_rows()), ""])


def summarize_results(results: EvaluationResults) -> list[str]:
    lines = []
    for table in map(select_pooled_rows, results.tables):
        for row in table.rows:
            if table.name == "ranks" and row.keys["by"] == "all" and row.keys["probe"] != PHOTO_PROBE_LABEL:
                rank_one = row.figures["rank 1"]
                remaining_misses = row.figures["misses left"]
                is_goal_met = rank_one.value >= RANK_ONE_GOAL or (
                    remaining_misses.value is not None and remaining_misses.value <= 0.5
                )
                lines.append(
                    f"- {row.keys['probe']}, by {row.keys['matcher']}: the hidden person is first in {rank_one}, "
                    f"leaving {remaining_misses} of the photo's misses. "
                    f"{RANK_ONE_GOAL:.0%}, or half the misses: {'yes' if is_goal_met else 'NO'}."
                )
            if table.name == "gains" and row.keys["mode"] == "reference-free":
                lines += [
                    f"- {row.keys['model']} less {row.keys['baseline']}, {name}: {gain}. "
                    f"Closer, by its interval: {'yes' if (gain.low or 0) > 0 else 'NO'}."
                    for name, gain in row.figures.items()
                ]
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", type=Path)
    parser.add_argument("--matcher", action="append", required=True, help="a directory, or dlib; may be repeated")
    parser.add_argument("--model", action="append", default=[], help="a directory; may be repeated; default: bundled")
    parser.add_argument("--limit", type=int, help="a seeded sample of this many morphs")
    parser.add_argument("--cache", type=Path, help="a directory that keeps the gallery's embeddings")
    parser.add_argument("--tables", action="store_true", help="all of the paper's tables too; imports torch")
    parser.add_argument("--by-method", action="store_true", help="a row for each morphing method too")
    parser.add_argument("--output", type=Path, help="also write JSON, CSV and HTML, with every row, to this directory")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    if not os.environ.get("DEMORPHCTL_TEST_DATA"):
        print("Skipped: DEMORPHCTL_TEST_DATA is not set.")
        return
    london_directory = Path(os.environ["DEMORPHCTL_TEST_DATA"]) / "data" / "frll"

    results = EvaluationResults(title="Reconstruction benchmark")
    loader = ModelLoader(jobs=options.jobs)
    with show_progress_bars() as progress:
        embedder = loader.load_face_embedder(options.matcher, progress)
        models = loader.load_demorphers(options.model)
        dataset = build_trial_dataset(options.trial, london_directory / "neutral_front", options.limit)
        morph_set = load_morph_set(dataset, embedder, len(dataset.morphs), seed=0)
        results.settings = {
            "morphs": f"{len(morph_set.samples)}, of {len(morph_set.source_faces)} people"
        } | loader.describe_models()
        if any("differential" in model.modes for model in models.values()):
            gallery = load_gallery_embeddings(options.trial / "gallery", embedder, options.cache)
            labels = read_demographics(london_directory / "people.csv") if options.tables else {}
            add_rank_table(
                results, morph_set, models, gallery, find_photos_by_subject(options.trial / "live"), labels, embedder
            )
        if not options.tables:
            models = {label: model for label, model in models.items() if "reference-free" in model.modes}
        if models:
            add_paper_tables(
                results, morph_set, models, embedder, load_quality_meter(results) if options.tables else None
            )
    results.warnings += embedder.get_warnings()
    if options.output:
        write_results(results, options.output, "reconstruction")
    print(*(f"- {name}: {value}" for name, value in results.settings.items()), "", sep="\n")
    for table in results.tables:
        if options.tables or table.name in ("ranks", "closeness", "gains"):
            print(format_markdown_table(table if options.by_method else select_pooled_rows(table)))
    print(*summarize_results(results), sep="\n")
    for warning in results.warnings:
        print_message(warning)


if __name__ == "__main__":
    try:
        main()
    except DemorphError as error:
        sys.exit(str(error))
