"""Discovery of labelled morphs or plain portraits on disk, and their split by subject. This module needs no torch."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from demorphctl.errors import InputError
from demorphctl.files import hash_file
from demorphctl.inputs.file_listing import find_files
from demorphctl.inputs.tabular.table_io import read_table

# File stems in the Face Research Lab London Set: the subject id, then 03 for neutral or 08 for smiling.
_LONDON_STEM = re.compile(r"(\d{3})_0[38]")
_LONDON_NEUTRAL_STEM = re.compile(r"(\d{3})_03")
# File stems of morphs of that set: AMSL and FRLL-Morphs, or MorDiff.
_PUBLIC_MORPH_STEM = re.compile(r"(\d{3})_(\d{3})|morphed_(\d{3})_03_and_(\d{3})_03")
_BOOLEAN_CELLS = {"1": True, "true": True, "0": False, "false": False}
_NON_IMAGE_SUFFIXES = {".txt", ".csv", ".json", ".md", ".tem", ".pdf", ".toml"}


@dataclass(frozen=True)
class LabelledMorph:
    """A morph's image file, with its morphing method and its two contributors' ids and source images."""

    path: Path
    method: str
    subject_ids: tuple[str, str]
    source_paths: tuple[Path, Path]


@dataclass(frozen=True)
class MorphDataset:
    """Portrait files by subject id, and the morphs made from them. `morphs` is empty for a set of plain portraits."""

    portraits: dict[str, list[Path]]
    morphs: list[LabelledMorph]

    def split(
        self, seed: int, train_fraction: float = 0.6, split_file: Path | None = None
    ) -> tuple[MorphDataset, MorphDataset]:
        """Return a training set and a test set with no subject in common. A morph that spans both is dropped.

        The subjects are assigned by the table `split_file`, or else at random by `seed` and `train_fraction`.
        """
        if split_file:
            is_train = _read_split_file(split_file)
            listed_ids = {subject_id for subject_id in self.portraits if _strip_leading_zeros(subject_id) in is_train}
            train_ids = {subject_id for subject_id in listed_ids if is_train[_strip_leading_zeros(subject_id)]}
            test_ids = listed_ids - train_ids
            if not train_ids or not test_ids:
                raise InputError(
                    f"{split_file} assigns {len(train_ids)} subjects of this set to training and {len(test_ids)} to "
                    "testing: check that its ids are the same."
                )
        else:
            permutation = np.random.default_rng(seed).permutation(sorted(self.portraits))
            shuffled_ids = [str(subject_id) for subject_id in permutation]
            train_count = round(train_fraction * len(shuffled_ids))
            train_ids = set(shuffled_ids[:train_count])
            test_ids = set(shuffled_ids[train_count:])
        return self.select_subjects(train_ids), self.select_subjects(test_ids)

    def select_subjects(self, subject_ids: set[str]) -> MorphDataset:
        """Return the portraits of `subject_ids`, and the morphs whose two contributors are both among them."""
        portraits = {subject_id: paths for subject_id, paths in self.portraits.items() if subject_id in subject_ids}
        return MorphDataset(portraits, [morph for morph in self.morphs if subject_ids.issuperset(morph.subject_ids)])


def read_dataset(path: Path, source_directory: Path | None = None) -> MorphDataset:
    """Read `path` as a table of morphs and their sources, a public morph set, or a directory of portraits.

    `source_directory` holds the London set, for a public morph set that does not include it.
    """
    path = path.resolve()
    if path.is_file():
        return _build_morph_dataset(_read_morph_table(path))
    photos = _list_photos(path)
    if any(_PUBLIC_MORPH_STEM.fullmatch(photo.stem) for photo in photos):
        source_photos = _list_photos(source_directory) if source_directory else photos
        return _build_morph_dataset(_label_public_morphs(photos, source_photos))
    portraits = defaultdict(list)
    for photo in photos:
        default_id = photo.stem if photo.parent == path else photo.parent.name
        portraits[_infer_subject_id(photo, default_id)].append(photo)
    if not portraits:
        raise InputError(f"{path} holds no photos: name a directory of portraits, a morph set or a CSV.")
    return MorphDataset(dict(portraits), [])


def validate_disjoint_subjects(train_set: MorphDataset, validation_set: MorphDataset) -> None:
    """Raise `InputError` if the two sets share a subject id or a portrait's content, which would leak training data."""
    shared_ids = train_set.portraits.keys() & validation_set.portraits.keys()
    if shared_ids:
        raise InputError(f"{min(shared_ids)} is in both the training and the validation data: remove them from one.")
    train_paths_by_hash = {hash_file(path): path for paths in train_set.portraits.values() for path in paths}
    for paths in validation_set.portraits.values():
        for path in paths:
            train_path = train_paths_by_hash.get(hash_file(path))
            if train_path:
                raise InputError(
                    f"{train_path} (training) and {path} (validation) are the same photo: give them one subject id."
                )


def _read_split_file(path: Path) -> dict[str, bool]:
    """Return whether each subject is for training, from a table in the format of the dc-GAN authors' id_split.csv."""
    is_train_by_id: dict[str, bool] = {}
    for row in read_table(path, ["id", "is_train"]):
        is_train = _BOOLEAN_CELLS.get(row["is_train"].casefold())
        if is_train is None:
            raise row.make_error("is_train", "write 1 for training, or 0 for testing")
        if is_train_by_id.setdefault(_strip_leading_zeros(row["id"]), is_train) != is_train:
            raise row.make_error("id", f"an earlier row gives {row['id']!r} another value of is_train")
    return is_train_by_id


def _strip_leading_zeros(subject_id: str) -> str:
    """Normalize a numeric id, because the authors' split file writes the London set's 005 as 5."""
    return subject_id.lstrip("0") if subject_id.isdecimal() else subject_id


def _list_photos(directory: Path) -> list[Path]:
    return [file.path for file in find_files([directory]).files if file.path.suffix.lower() not in _NON_IMAGE_SUFFIXES]


def _infer_subject_id(photo: Path, default_id: str) -> str:
    """Return the subject id in a file name of the London set, or `default_id` for any other name."""
    match = _LONDON_STEM.fullmatch(photo.stem)
    return match[1] if match else default_id


def _label_public_morphs(photos: list[Path], source_photos: list[Path]) -> list[LabelledMorph]:
    """Label those `photos` that are named as public morphs. The method is the name of the morph's directory."""
    neutral_photos = {
        match[1]: photo for photo in source_photos if (match := _LONDON_NEUTRAL_STEM.fullmatch(photo.stem))
    }
    morphs = []
    for photo in photos:
        match = _PUBLIC_MORPH_STEM.fullmatch(photo.stem)
        if not match:
            continue
        first_id, second_id = (group for group in match.groups() if group)
        for subject_id in (first_id, second_id):
            if subject_id not in neutral_photos:
                raise InputError(
                    f"{photo} needs the London set's {subject_id}_03.jpg: name its directory with --sources."
                )
        source_paths = (neutral_photos[first_id], neutral_photos[second_id])
        morphs.append(LabelledMorph(photo, photo.parent.name, (first_id, second_id), source_paths))
    return morphs


def _read_morph_table(table_path: Path) -> list[LabelledMorph]:
    path_columns = ("morph", "source_1", "source_2")
    morphs = []
    for row in read_table(table_path, path_columns, ("method", "person_1", "person_2")):
        paths = [(table_path.parent / row[column]).resolve() for column in path_columns]
        for column, path in zip(path_columns, paths, strict=True):
            if not path.is_file():
                raise InputError(f"{table_path}, row {row.row_number}, column {column}: there is no file {path}.")
        morph_path, first_path, second_path = paths
        first_id = row["person_1"] or _infer_subject_id(first_path, str(first_path))
        second_id = row["person_2"] or _infer_subject_id(second_path, str(second_path))
        method = row["method"] or table_path.stem
        morphs.append(LabelledMorph(morph_path, method, (first_id, second_id), (first_path, second_path)))
    return morphs


def _build_morph_dataset(morphs: list[LabelledMorph]) -> MorphDataset:
    """Return a dataset of `morphs` whose portraits are their source images."""
    portraits = defaultdict(set)
    for morph in morphs:
        for subject_id, source_path in zip(morph.subject_ids, morph.source_paths, strict=True):
            portraits[subject_id].add(source_path)
    return MorphDataset({subject_id: sorted(paths) for subject_id, paths in sorted(portraits.items())}, morphs)
