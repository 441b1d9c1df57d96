"""Build the demo's sample of composite subjects: python export/recipes/sample.py DATA"""

import shutil
import sys
from pathlib import Path

import numpy as np
from portrait_datasets import load_london_faces, read_london_subjects

import demorphctl
from demorphctl.faces.detector import FaceDetector
from demorphctl.faces.face import AlignedFace, encode_jpeg
from demorphctl.inputs.tabular.table_io import write_csv
from demorphctl.models.runtime import Runtime
from demorphctl.morphs.blend import MorphParameters, morph_faces
from demorphctl.morphs.capture import simulate_recapture, simulate_submission
from demorphctl.morphs.composite import DONOR_COUNT, build_composite_face

ENROLLED_COUNT = 40
UNENROLLED_COUNT = 4
NEUTRAL = 0
SMILING = 1
# Subject indices of the applicant and the hidden contributor (None: bona fide).
# Indices of equal parity have the same sex, and those from ENROLLED_COUNT are not enrolled.
CASES = [
    (0, 2),
    (1, 3),
    (4, 6),
    (5, 7),
    (8, 10),
    (9, 11),
    (12, 40),
    (13, 41),
    (14, None),
    (15, None),
    (16, None),
    (42, None),
]

data_directory = Path(sys.argv[1])
detector = FaceDetector(Runtime())
rng = np.random.default_rng(1)
sample_directory = Path(demorphctl.__file__).parent / "sample"
donors = [
    [
        load_london_faces(data_directory, row["id"], detector)
        for row in read_london_subjects(data_directory, "train")
        if row["gender"] == sex
    ]
    for sex in ("female", "male")
]


def create_subject_faces(sex: int, used_donor_sets: list[np.ndarray]) -> list[AlignedFace]:
    """Return a neutral and a smiling face that share at most one donor feature with each of `used_donor_sets`."""
    while True:
        donor_set = rng.choice(len(donors[sex]), DONOR_COUNT, replace=False)
        if all((donor_set == other).sum() <= 1 for other in used_donor_sets):
            used_donor_sets.append(donor_set)
            return [
                detector.fit_landmarks(
                    build_composite_face([donors[sex][donor][expression] for donor in donor_set]).pixels
                )
                for expression in (NEUTRAL, SMILING)
            ]


def save_jpeg(relative_path: str, pixels: np.ndarray) -> str:
    (sample_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
    (sample_directory / relative_path).write_bytes(encode_jpeg(pixels, 90))
    return relative_path


for subdirectory in ("gallery", "live", "flagged"):
    shutil.rmtree(sample_directory / subdirectory, ignore_errors=True)
used_donor_sets: list[list[np.ndarray]] = [[], []]
subject_faces = [
    create_subject_faces(index % 2, used_donor_sets[index % 2]) for index in range(ENROLLED_COUNT + UNENROLLED_COUNT)
]
subject_ids = [f"S{index + 1:03}" for index in range(len(subject_faces))]
for subject_id, (_, smiling) in zip(subject_ids[:ENROLLED_COUNT], subject_faces, strict=False):
    save_jpeg(f"gallery/{subject_id}.jpg", simulate_recapture(smiling.pixels, rng))
rows = []
for photo_number, case_index in enumerate(rng.permutation(len(CASES)), 1):
    applicant, hidden = CASES[case_index]
    face = subject_faces[applicant][NEUTRAL]
    if hidden is not None:
        face = morph_faces(
            face, subject_faces[hidden][NEUTRAL], MorphParameters(splice=case_index % 3 > 0, hairline=0.5)
        )
    rows.append(
        {
            "file": save_jpeg(f"flagged/photo-{photo_number:02}.jpg", simulate_submission(face.pixels, rng)),
            "applicant": subject_ids[applicant],
            "reference": save_jpeg(
                f"live/{subject_ids[applicant]}.jpg", simulate_recapture(subject_faces[applicant][SMILING].pixels, rng)
            ),
            "hidden": "" if hidden is None else subject_ids[hidden],
            "enrolled": " ".join(
                subject_ids[index] for index in (applicant, hidden) if index is not None and index < ENROLLED_COUNT
            ),
        }
    )
for table_name, columns in (("manifest", ["reference"]), ("truth", ["hidden", "enrolled"])):
    with (sample_directory / f"{table_name}.csv").open("wb") as file:
        write_csv(file, ["file", "applicant", *columns], rows)
