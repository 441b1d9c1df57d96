"""The scores of each morph against its contributors' probes, and the file format that vendors exchange them in."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from demorphctl.errors import InputError
from demorphctl.evaluation.input_tables import parse_score
from demorphctl.evaluation.metrics.attack_potential import is_match
from demorphctl.files import write_atomic

MAX_FILE_BYTES = 256 * 2**20
MAX_ATTEMPTS = 1000
SYSTEMS_FILE_FORMAT = '{"NAME": [THRESHOLD, true]}, with false where the scores are distances'

AttemptScores = dict[str, dict[str, np.ndarray]]
"""`scores[morph_id][contributor_id]` has one score for each attempt, NaN for a failed one."""


@dataclass(frozen=True)
class RecognitionSystem:
    """A face recognition system's threshold and scores. The scores are distances unless `is_similarity`."""

    name: str
    threshold: float
    is_similarity: bool
    scores: AttemptScores

    @property
    def comparison_keys(self) -> set[tuple[str, str]]:
        """The morph id and contributor id of each line of the score file."""
        return {(morph_id, subject_id) for morph_id, by_subject in self.scores.items() for subject_id in by_subject}

    def count_failed_comparisons(self) -> int:
        return sum(
            int(np.isnan(self.scores[morph_id][subject_id]).sum()) for morph_id, subject_id in self.comparison_keys
        )


def read_score_file(path: Path) -> AttemptScores:
    """Read a file in which each line has a morph id, a contributor id and one score for each attempt."""
    scores: AttemptScores = {}
    for line_number, line in enumerate(_read_text(path).splitlines(), 1):
        fields = _split_fields(line)
        if not any(fields):
            continue
        location = f"{path}, line {line_number}"
        if len(fields) < 3 or not all(fields):
            raise InputError(
                f"{location}: expected a morph id, a contributor id and a score for each attempt, separated by tabs "
                "or spaces; write nan for an attempt that failed."
            )
        morph_id, subject_id, *attempts = fields
        if len(attempts) > MAX_ATTEMPTS:
            raise InputError(f"{location} has {len(attempts)} attempts; the maximum is {MAX_ATTEMPTS}.")
        if subject_id in scores.setdefault(morph_id, {}):
            raise InputError(f"{location} repeats morph {morph_id!r} and contributor {subject_id!r}; keep one line.")
        scores[morph_id][subject_id] = np.array([parse_score(text, location) for text in attempts])
    if not scores:
        raise InputError(f"{path} holds no scores.")
    for morph_id, by_subject in scores.items():
        if len(by_subject) < 2:
            raise InputError(f"{path}: morph {morph_id!r} has one contributor; give a line for each of two or more.")
    return scores


def read_systems(score_directory: Path, systems_path: Path) -> list[RecognitionSystem]:
    """Read the systems that the JSON file `systems_path` lists, each with its NAME.txt in `score_directory`."""
    advice = f"write {SYSTEMS_FILE_FORMAT}"
    try:
        # Objects are parsed as tuples of pairs, because a dict would silently drop a duplicate name.
        entries = json.loads(_read_text(systems_path), object_pairs_hook=tuple, parse_int=float)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{systems_path} is not JSON ({error}); {advice}.") from None
    if not isinstance(entries, tuple) or not entries:
        raise InputError(f"{systems_path} names no system; {advice}.")
    name_counts = Counter(name for name, _ in entries)
    systems = []
    for name, entry in entries:
        if name_counts[name] > 1 or not name.isprintable() or "/" in name or "\\" in name:
            raise InputError(f"{systems_path}: name system {name!r} once, as its score file is named without .txt.")
        match entry:
            case [float(threshold), bool(is_similarity)] if math.isfinite(threshold):
                scores = read_score_file(score_directory / f"{name}.txt")
                systems.append(RecognitionSystem(name, threshold, is_similarity, scores))
            case _:
                raise InputError(f"{systems_path}: system {name!r} needs a number and a boolean; {advice}.")
    return systems


def write_systems(systems: list[RecognitionSystem], score_directory: Path) -> None:
    """Write each system's NAME.txt, and FRS_Info.json, to `score_directory`, in the format of `read_systems`."""
    score_directory.mkdir(parents=True, exist_ok=True)
    for system in systems:
        lines = (
            "\t".join([morph_id, subject_id, *map(repr, attempts.tolist())]) + "\n"
            for morph_id, by_subject in system.scores.items()
            for subject_id, attempts in by_subject.items()
        )
        write_atomic(score_directory / f"{system.name}.txt", "".join(lines).encode())
    entries = {system.name: [system.threshold, system.is_similarity] for system in systems}
    write_atomic(score_directory / "FRS_Info.json", json.dumps(entries).encode())


def count_matches(systems: list[RecognitionSystem]) -> tuple[np.ndarray, np.ndarray]:
    """Return the counts of verified attempts and of all attempts, each as [morph, contributor, system].

    Morphs are in the order of the first system. A morph with fewer contributors than the others repeats its own.
    """
    _validate_same_comparisons(systems)
    morphs = systems[0].scores
    contributor_count = max(map(len, morphs.values()))
    match_counts = np.zeros((len(morphs), contributor_count, len(systems)), int)
    attempt_counts = np.zeros_like(match_counts)
    for morph_index, (morph_id, by_subject) in enumerate(morphs.items()):
        for contributor_index, subject_id in enumerate(islice(cycle(by_subject), contributor_count)):
            for system_index, system in enumerate(systems):
                matches = is_match(system.scores[morph_id][subject_id], system.threshold, system.is_similarity)
                match_counts[morph_index, contributor_index, system_index] = matches.sum()
                attempt_counts[morph_index, contributor_index, system_index] = len(matches)
    return match_counts, attempt_counts


def _validate_same_comparisons(systems: list[RecognitionSystem]) -> None:
    first, *others = systems
    expected_keys = first.comparison_keys
    for system in others:
        unshared_keys = system.comparison_keys ^ expected_keys
        if unshared_keys:
            morph_id, subject_id = min(unshared_keys)
            raise InputError(
                f"Only one of {first.name} and {system.name} has a line for morph {morph_id!r} and contributor "
                f"{subject_id!r}; every system must score the same morphs and contributors."
            )


def _split_fields(line: str) -> list[str]:
    """Split `line` at tabs if it has any, so that an id may contain spaces, and otherwise at spaces."""
    separator = "\t" if "\t" in line.strip() else None
    # A spreadsheet pads short lines with trailing tabs.
    return [field.strip().strip('"') for field in line.rstrip().split(separator)]


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the maximum of {MAX_FILE_BYTES // 2**20} MiB.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it again as UTF-8.") from None
