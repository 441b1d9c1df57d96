"""The public portraits that the recipes read. DATA holds `years/`, `frll/`, `canada/` and `synthetic/`."""

import csv
import logging
from pathlib import Path

import numpy as np

from demorphctl.errors import UnusablePhotoError
from demorphctl.faces.detector import FaceDetector
from demorphctl.faces.face import AlignedFace
from demorphctl.inputs.decoding import read_image
from demorphctl.morphs.wear import OCCLUSIONS

YEARS_CREDIT = "official portraits of the US Congress (public domain) and of the UK Parliament (CC BY 3.0)"
LONDON_CREDIT = "Face Research Lab London Set (DeBruine & Jones 2017, CC BY 4.0)"
SINGLES_CREDIT = "Young Adult White Faces (DeBruine & Jones 2017, CC BY 4.0) and faker-js's generated portraits (CC0)"
TRAINING_DATA_CREDIT = f"the `train` people of {YEARS_CREDIT} and of the {LONDON_CREDIT}; {SINGLES_CREDIT}"


def read_london_subjects(data_directory: Path, split: str) -> list[dict[str, str]]:
    with (data_directory / "frll" / "people.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if row["split"] == split]


def get_london_photo_paths(data_directory: Path, subject_id: str) -> tuple[Path, Path]:
    """Return the paths of the subject's neutral and smiling photos."""
    return (
        data_directory / "frll" / "neutral_front" / f"{subject_id}.jpg",
        data_directory / "frll" / "smiling_front" / f"{subject_id}.jpg",
    )


def load_london_faces(data_directory: Path, subject_id: str, detector: FaceDetector) -> tuple[AlignedFace, AlignedFace]:
    neutral, smiling = (
        detector.detect_single_face(read_image(path)).face
        for path in get_london_photo_paths(data_directory, subject_id)
    )
    return neutral, smiling


def list_training_photos(data_directory: Path) -> dict[str, list[Path]]:
    """Return one photo per capture session for each subject of the training split, by subject id."""
    photos_by_subject: dict[str, list[Path]] = {}
    for photo in sorted((data_directory / "years" / "train").glob("*.jpg")):
        photos_by_subject.setdefault(f"years-{photo.stem.partition('_')[0]}", []).append(photo)
    photos_by_subject |= {
        f"london-{row['id']}": list(get_london_photo_paths(data_directory, row["id"]))
        for row in read_london_subjects(data_directory, "train")
    }
    single_photo_subjects = {
        f"{dataset}-{path.stem}": [path]
        for dataset in ("canada", "synthetic")
        for path in sorted((data_directory / dataset).glob("*.jpg"))
    }
    return photos_by_subject | single_photo_subjects


def load_training_faces(data_directory: Path, detector: FaceDetector) -> dict[str, list[AlignedFace]]:
    faces_by_subject: dict[str, list[AlignedFace]] = {}
    for subject_id, photos in list_training_photos(data_directory).items():
        for photo in photos:
            try:
                face = detector.detect_single_face(read_image(photo)).face
                faces_by_subject.setdefault(subject_id, []).append(face)
            except UnusablePhotoError as error:
                logging.warning("Skipping %s: %s", photo, error)
    return faces_by_subject


def add_occlusions(faces: list[AlignedFace], detector: FaceDetector) -> list[AlignedFace]:
    """Return `faces` with a synthetic occlusion each: glasses, a scarf, a stamp or a hologram, in rotation."""
    rng = np.random.default_rng(0)
    return [
        detector.fit_landmarks(OCCLUSIONS[index % len(OCCLUSIONS)](face, rng).pixels)
        for index, face in enumerate(faces)
    ]
