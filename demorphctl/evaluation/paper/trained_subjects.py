"""The people of public sets whom the bundled models were trained on, recognized by their files' names."""

import re
from pathlib import Path

from demorphctl.training.datasets import MorphDataset

# fmt: off
TRAINED_LONDON_IDS = frozenset({
    "003", "006", "013", "018", "022", "024", "030", "032", "033", "036", "063", "064", "067", "069", "082", "086",
    "090", "092", "094", "097", "099", "101", "105", "107", "114", "119", "122", "124", "125", "126", "127", "132",
    "141", "143", "144", "173",
})
# fmt: on
"""Of the Face Research Lab London Set, from which AMSL, FRLL-Morphs and MorDiff are made."""
_LONDON_STEM = re.compile(r"(\d{3})(_\d\d)?")
"""A subject's number, and optionally the number of the view."""


def exclude_trained_subjects(dataset: MorphDataset) -> MorphDataset:
    """Return `dataset` without the people in `TRAINED_LONDON_IDS`, and without every morph of one of them."""
    subject_ids = {subject_id for subject_id, paths in dataset.portraits.items() if not any(map(_is_trained, paths))}
    return dataset.select_subjects(subject_ids)


def _is_trained(portrait_path: Path) -> bool:
    match = _LONDON_STEM.fullmatch(portrait_path.stem)
    return match is not None and match[1] in TRAINED_LONDON_IDS
