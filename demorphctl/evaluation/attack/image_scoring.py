"""Comparison of morph images with their contributors' probe photos, with one recognition system for each matcher."""

import os
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from demorphctl.calibration.tails import can_measure_rate
from demorphctl.errors import InputError
from demorphctl.evaluation.attack.score_files import AttemptScores, RecognitionSystem
from demorphctl.evaluation.face_embedder import FaceEmbedder
from demorphctl.evaluation.metrics import rates
from demorphctl.evaluation.results.document import Estimate, EvaluationResults
from demorphctl.inputs.identifiers import sanitize_id
from demorphctl.inputs.tabular.table_io import TableReader
from demorphctl.training.datasets import read_dataset


class MorphFile(NamedTuple):
    path: Path
    contributor_ids: list[str]


def read_morph_files(path: Path, source_directory: Path | None, probe_ids: Container[str]) -> dict[str, MorphFile]:
    """Return the morphs at `path` by id.

    `path` is a table with one row for each morph and contributor, or a table or directory that `read_dataset` reads
    together with `source_directory`. `probe_ids` are the subjects who have probes.
    """
    if path.is_dir() or _has_source_columns(path):
        morphs = _read_labelled_morphs(path.resolve(), source_directory, probe_ids)
    else:
        morphs = _read_contributor_table(path)
    if not morphs:
        raise InputError(f"{path} names no morphs; give a table with the columns morph, source_1 and source_2.")
    for morph_id, morph in morphs.items():
        distinct_count = len(set(morph.contributor_ids))
        if distinct_count < 2 or distinct_count < len(morph.contributor_ids):
            raise InputError(f"{path}: morph {morph_id!r} needs two or more different contributors, each listed once.")
    return morphs


def score_morph_files(
    results: EvaluationResults,
    morphs: Mapping[str, MorphFile],
    probe_paths: Mapping[str, Sequence[Path]],
    far: float,
    embedder: FaceEmbedder,
) -> list[RecognitionSystem]:
    """Compare each morph with its contributors' probes, and add the table of thresholds to `results`.

    `probe_paths` holds each subject's probes, one for each attempt. Each matcher's threshold is set for the false
    accept rate `far` on the non-mated pairs of probes.
    """
    if not 0 < far < 1:
        raise InputError(f"--far must be a fraction between 0 and 1, such as 0.001, not {far:g}.")
    missing_ids = {subject_id for morph in morphs.values() for subject_id in morph.contributor_ids} - set(probe_paths)
    if missing_ids:
        raise InputError(
            f"There is no probe of {min(missing_ids)!r}; give each contributor a directory of probes, named by id."
        )
    probes = embedder.embed_portraits("Reading probes", probe_paths)
    morph_paths = [morph.path for morph in morphs.values()]
    morph_embeddings = embedder.map_items("Reading morphs", embedder.embed_file, morph_paths)
    note = "Set on the pairs of probes that show different people. FRR is on the pairs that show the same person."
    table = results.ensure_table("thresholds", f"Thresholds for {100 * far:g}% FAR", note)
    systems = []
    for matcher in embedder.embedding_models:
        scores: AttemptScores = {}
        for (morph_id, morph), embeddings in zip(morphs.items(), morph_embeddings, strict=True):
            probe_scores = probes.compute_scores(matcher, embeddings)
            scores[morph_id] = {
                subject_id: _pad_attempts(probe_scores[probes.subject_ids == subject_id], len(probe_paths[subject_id]))
                for subject_id in morph.contributor_ids
            }
        non_mated_scores = probes.compute_non_mated_scores(matcher)
        threshold = rates.find_threshold(non_mated_scores, far)
        systems.append(RecognitionSystem(matcher, threshold, is_similarity=True, scores=scores))
        estimates = _estimate_error_rates(probes.compute_mated_scores(matcher), non_mated_scores, threshold, far)
        table.add_row({"system": matcher}, estimates)
    non_mated_count = len(non_mated_scores)  # The same for every matcher.
    if not can_measure_rate(far, non_mated_count):
        results.warnings.append(
            f"{non_mated_count} impostor pairs are too few to show {100 * far:g}% FAR. Each threshold is the highest "
            "impostor score, which is probably too lenient, so the potential may be overstated."
        )
    results.warnings += embedder.get_warnings()
    return systems


def _has_source_columns(table_path: Path) -> bool:
    """Return whether the table is in the format of `train` and `evaluate`, with one row for each morph."""
    return TableReader(table_path, [], ["file", "subject", "morph", "source_1", "source_2"]).has_column("source_1")


def _read_labelled_morphs(path: Path, source_directory: Path | None, probe_ids: Container[str]) -> dict[str, MorphFile]:
    morphs = {}
    for morph in read_dataset(path, source_directory).morphs:
        morph_id = sanitize_id(os.path.relpath(morph.path, path if path.is_dir() else path.parent))
        contributors = zip(morph.subject_ids, morph.source_paths, strict=True)
        morphs[morph_id] = MorphFile(
            morph.path, [_find_probe_id(*contributor, probe_ids) for contributor in contributors]
        )
    return morphs


def _find_probe_id(subject_id: str, source_path: Path, probe_ids: Container[str]) -> str:
    """Return a contributor's id. If the table names no person, that is the source's file name, or its directory's."""
    if subject_id != str(source_path):
        return sanitize_id(subject_id)
    stem = sanitize_id(source_path.stem)
    directory_name = sanitize_id(source_path.parent.name)
    return directory_name if stem not in probe_ids and directory_name in probe_ids else stem


def _read_contributor_table(table_path: Path) -> dict[str, MorphFile]:
    morphs: dict[str, MorphFile] = {}
    for row in TableReader(table_path, ["file", "subject"]):
        image_path = table_path.parent / row["file"]
        if not image_path.is_file():
            raise row.make_error("file", "there is no such file (paths are relative to the table)")
        morph = morphs.setdefault(sanitize_id(row["file"]), MorphFile(image_path, []))
        morph.contributor_ids.append(sanitize_id(row["subject"]))
    return morphs


def _pad_attempts(scores: np.ndarray, attempt_count: int) -> np.ndarray:
    """Pad `scores` to `attempt_count` with NaN: a probe in which no face was detected is a failed attempt."""
    return np.concatenate([scores, np.full(attempt_count - len(scores), np.nan)])


def _estimate_error_rates(
    mated_scores: np.ndarray, non_mated_scores: np.ndarray, threshold: float, target_far: float
) -> dict[str, Estimate]:
    far = float(np.mean(non_mated_scores > threshold))
    frr = float(np.mean(mated_scores <= threshold)) if len(mated_scores) else np.nan
    return {
        "threshold": Estimate.from_values(threshold),
        "impostor pairs": Estimate.from_values(len(non_mated_scores), "count"),
        "FAR": Estimate.from_operating_point(far, target_far, len(non_mated_scores)),
        "FRR": Estimate.from_values(frr, "share"),
    }
