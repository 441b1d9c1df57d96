"""The pool archive: the arrays of a pool .npz, read from such a file or built from portraits or from a workspace."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from zipfile import BadZipFile

import cv2
import numpy as np
from sqlalchemy import select

from demorphctl.db.schema import portraits
from demorphctl.errors import InputError
from demorphctl.faces.face import AlignedFace, encode_jpeg
from demorphctl.faces.landmarks import CONTROL_POINTS
from demorphctl.gallery.store import read_verified_portraits
from demorphctl.progress import Progress
from demorphctl.training.datasets import MorphDataset, read_dataset, validate_disjoint_subjects
from demorphctl.training.pool_config import PoolConfig
from demorphctl.training.samples import detect_training_face
from demorphctl.workspace.settings import SETTINGS_FILE
from demorphctl.workspace.workspace import Workspace

type Archive = Mapping[str, np.ndarray]
type _Portrait = tuple[AlignedFace, float]
"""A face, and its eye distance in the source photo."""

TRAIN_SPLIT = 0
DEV_SPLIT = 1
LANDMARK_UNITS_PER_PIXEL = 64
SHARP_EYE_DISTANCE = 48
"""Source photos with eyes at least this many pixels apart are sampled, and paired, as a group of their own."""
_MESH_INDICES = [*CONTROL_POINTS, 4]
_MIN_SUBJECT_COUNT = 4
_JPEG_QUALITY = 95
_ROW_SHAPES = {
    "landmarks": (len(_MESH_INDICES), 2),
    "subject": (),
    "split": (),
    "eye_distance": (),
    "sampling_weight": (),
}


def load_archive(config: PoolConfig, progress: Progress) -> Archive:
    """Return the pool of `config.data`. Raise `InputError` if it is unusable or too small."""
    if config.data.is_file():
        if config.split_file:
            raise InputError(f"{config.data} has its own `split` array: omit split_file.")
        return _read_pool_file(config.data)
    if (config.data / SETTINGS_FILE).is_file():
        return _read_workspace(config, progress)
    return _read_portrait_directory(config, progress)


def read_npz(path: Path, required_names: Iterable[str]) -> Archive:
    """Return the arrays of the .npz file `path`, which has image files end to end in `data` and their `offsets`."""
    try:
        with path.open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file))
    except (OSError, ValueError, BadZipFile) as error:
        raise InputError(f"{path} cannot be read as an .npz file ({error}): see docs/training.md.") from error
    for name in ("data", "offsets", *required_names):
        if name not in arrays:
            raise InputError(f"{path} has no array {name!r}: see docs/training.md.")
    return arrays


def hash_archive(archive: Archive) -> str:
    digest = hashlib.sha256()
    for name in sorted(archive):
        digest.update(np.ascontiguousarray(archive[name]).data)
    return digest.hexdigest()


def _read_pool_file(path: Path) -> Archive:
    archive = read_npz(path, [*_ROW_SHAPES, "mean_landmarks"])
    face_count = len(archive["offsets"]) - 1
    expected_shapes = {name: (face_count, *shape) for name, shape in _ROW_SHAPES.items()}
    for name, expected_shape in (expected_shapes | {"mean_landmarks": _ROW_SHAPES["landmarks"]}).items():
        if archive[name].shape != expected_shape:
            raise InputError(f"In {path}, {name!r} has the shape {archive[name].shape}, not {expected_shape}.")
    _validate_split(archive["subject"], archive["split"], path)
    return archive


def _read_workspace(config: PoolConfig, progress: Progress) -> Archive:
    with Workspace.open(config.data) as workspace, workspace.read_transaction() as connection:
        portrait_ids = defaultdict(list)
        query = select(portraits.c.subject, portraits.c.id).order_by(portraits.c.subject, portraits.c.id)
        for subject_id, portrait_id in connection.execute(query):
            portrait_ids[subject_id].append(portrait_id)

        def iter_portraits(subject_id: str) -> Iterator[_Portrait]:
            for portrait in read_verified_portraits(connection, portrait_ids[subject_id]):
                yield AlignedFace.from_bytes(portrait.face), SHARP_EYE_DISTANCE  # The source's is not stored.

        return _build_archive(_assign_splits(portrait_ids, config), iter_portraits, config.data, progress)


def _read_portrait_directory(config: PoolConfig, progress: Progress) -> Archive:
    dataset = read_dataset(config.data)
    splits = _assign_splits(dataset.portraits, config)
    train_set, dev_set = (
        dataset.select_subjects({subject_id for subject_id in splits if splits[subject_id] == split})
        for split in (TRAIN_SPLIT, DEV_SPLIT)
    )
    validate_disjoint_subjects(train_set, dev_set)

    def iter_portraits(subject_id: str) -> Iterator[_Portrait]:
        for path in dataset.portraits[subject_id]:
            detected = detect_training_face(path)
            if detected:
                yield detected.face, detected.eye_distance

    return _build_archive(splits, iter_portraits, config.data, progress)


def _assign_splits(portraits_by_subject: Mapping[str, Sized], config: PoolConfig) -> dict[str, int]:
    """Return the split of at most `max_subjects` subjects, of whom those with several portraits are preferred.

    Without a split file, a hash of the id decides, so that no subject changes sides when the register grows.
    """

    def hash_to_fraction(purpose: str, subject_id: str) -> float:
        digest = hashlib.sha256(f"{config.seed}:{purpose}:{subject_id}".encode(errors="surrogatepass")).digest()
        return int.from_bytes(digest[:6]) / 2**48

    if config.split_file:
        subjects = MorphDataset({subject_id: [] for subject_id in portraits_by_subject}, [])
        train_set, dev_set = subjects.split(config.seed, split_file=config.split_file)
        splits = dict.fromkeys(train_set.portraits, TRAIN_SPLIT) | dict.fromkeys(dev_set.portraits, DEV_SPLIT)
    else:
        splits = {
            subject_id: TRAIN_SPLIT if hash_to_fraction("split", subject_id) < config.train_share else DEV_SPLIT
            for subject_id in portraits_by_subject
        }
    ranked_ids = sorted(
        splits, key=lambda subject_id: (len(portraits_by_subject[subject_id]) < 2, hash_to_fraction("rank", subject_id))
    )
    return {subject_id: splits[subject_id] for subject_id in ranked_ids[: config.max_subjects]}


def _build_archive(
    splits: Mapping[str, int], iter_portraits: Callable[[str], Iterator[_Portrait]], source: Path, progress: Progress
) -> Archive:
    files = []
    columns: dict[str, list[object]] = {name: [] for name in _ROW_SHAPES}
    for subject_index, (subject_id, split) in enumerate(splits.items()):
        for face, eye_distance in iter_portraits(subject_id):
            files.append(encode_jpeg(face.pixels, _JPEG_QUALITY))
            columns["landmarks"].append(np.round(face.landmarks[_MESH_INDICES] * LANDMARK_UNITS_PER_PIXEL))
            columns["subject"].append(subject_index)
            columns["split"].append(split)
            columns["eye_distance"].append(eye_distance)
            columns["sampling_weight"].append(1)
        progress("Reading faces", subject_index + 1, len(splits))
    archive = {name: np.array(values) for name, values in columns.items()}
    _validate_split(archive["subject"], archive["split"], source)
    return archive | {
        "data": np.frombuffer(b"".join(files), np.uint8),
        "offsets": np.cumsum([0, *map(len, files)]),
        "mean_landmarks": archive["landmarks"][archive["split"] == TRAIN_SPLIT].mean(0) / LANDMARK_UNITS_PER_PIXEL,
    }


def _validate_split(subjects: np.ndarray, splits: np.ndarray, source: Path) -> None:
    train_subjects = set(subjects[splits == TRAIN_SPLIT].tolist())
    dev_subjects = set(subjects[splits == DEV_SPLIT].tolist())
    if train_subjects & dev_subjects:
        raise InputError(f"In {source}, subject {min(train_subjects & dev_subjects)} is in both splits: correct it.")
    if min(len(train_subjects), len(dev_subjects)) < _MIN_SUBJECT_COUNT:
        raise InputError(
            f"{source} gives {len(train_subjects)} subjects to train on and {len(dev_subjects)} to hold out, and each "
            f"side needs {_MIN_SUBJECT_COUNT}: add portraits, or change train_share."
        )


def decode_images(archive: Archive, rows: Sequence[int], size: int) -> np.ndarray:
    """Decode the image files `rows` of `archive` to RGB bytes (rows, 3, size, size)."""
    images = np.empty((len(rows), 3, size, size), np.uint8)
    offsets = archive["offsets"]
    for index, row in enumerate(rows):
        content = archive["data"][offsets[row] : offsets[row + 1]]
        image = cv2.imdecode(content, cv2.IMREAD_COLOR_RGB) if len(content) else None
        if image is None:
            raise InputError(f"Image {row} of the .npz file's `data` cannot be decoded: build the file again.")
        interpolation = cv2.INTER_AREA if len(image) >= size else cv2.INTER_LANCZOS4
        images[index] = cv2.resize(image, (size, size), interpolation=interpolation).transpose(2, 0, 1)
    return images
