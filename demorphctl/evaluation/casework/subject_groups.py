"""Grouping of photos by subject, by morphing method and by the subjects' sex and ethnicity."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from demorphctl.errors import InputError
from demorphctl.inputs.identifiers import sanitize_id
from demorphctl.inputs.tabular.table_io import read_table
from demorphctl.training.datasets import read_dataset

Demographics = Mapping[str, Mapping[str, str]]
"""`demographics[attribute][subject_id]` is a label, such as `demographics["sex"]["001"] == "female"`."""


def find_photos_by_subject(directory: Path) -> dict[str, list[Path]]:
    """List the photos in `directory` by subject id: a subdirectory's name, or the stem of a top-level file."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory; give one with a subdirectory or a photo for each person.")
    portraits = read_dataset(directory.resolve()).portraits
    return {sanitize_id(subject_id): paths for subject_id, paths in portraits.items()}


def read_demographics(path: Path) -> Demographics:
    """Read a table with the columns `id`, `sex` (or `gender`) and `ethnicity`. Labels are case-folded."""
    demographics: dict[str, dict[str, str]] = {"sex": {}, "ethnicity": {}}
    for row in read_table(path, ["id"], ["sex", "gender", "ethnicity"]):
        subject_id = sanitize_id(row["id"])
        row_labels = {"sex": row["sex"] or row["gender"], "ethnicity": row["ethnicity"]}
        for attribute, label in row_labels.items():
            if label and demographics[attribute].setdefault(subject_id, label.casefold()) != label.casefold():
                raise row.make_error("id", f"an earlier row gives '{subject_id}' another {attribute}")
    if not any(demographics.values()):
        raise InputError(f"{path} holds no labels; give it the columns id, sex and ethnicity.")
    return {attribute: labels for attribute, labels in demographics.items() if labels}


def iter_groups(
    methods: Sequence[str], subject_ids: Sequence[str], demographics: Demographics
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield the attribute, the label and the boolean photo mask of each group, starting with ("all", "all").

    `methods` and `subject_ids` have one entry for each photo. Photos are grouped by method if there are several,
    and by each attribute of `demographics`.
    """
    yield "all", "all", np.ones(len(subject_ids), bool)
    photo_labels = {"method": methods} if len(set(methods)) > 1 else {}
    for attribute, subject_labels in demographics.items():
        if subject_labels.keys().isdisjoint(subject_ids):
            raise InputError(f"--people gives no evaluated subject a {attribute}; check that its ids are the same.")
        photo_labels[attribute] = [subject_labels.get(subject_id, "not given") for subject_id in subject_ids]
    for attribute, labels in photo_labels.items():
        for label in sorted(set(labels)):
            yield attribute, label, np.array(labels) == label


def format_group_title(title: str, attribute: str) -> str:
    """Return `title` with the `attribute` that the plot is grouped by, unless that is "all"."""
    return title if attribute == "all" else f"{title}, by {attribute}"
