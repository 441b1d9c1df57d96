"""Faces that another tool has drawn for a labelled set's morphs, as `evaluate --outputs` reads them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from demorphctl.errors import InputError
from demorphctl.evaluation.face_embedder import FaceEmbedder
from demorphctl.evaluation.paper.measurements import MISSING_CROP, DemorpherOutput, Measurements, measure_outputs
from demorphctl.evaluation.paper.morph_set import MorphSample, MorphSet
from demorphctl.faces.face import AlignedFace
from demorphctl.inputs.file_listing import escape_filename, find_files
from demorphctl.models.manifest import MODES, Mode

if TYPE_CHECKING:
    from demorphctl.evaluation.paper.image_quality import QualityMeter

FACE_NAMES: dict[Mode, tuple[str, ...]] = {"reference-free": ("face_1", "face_2"), "differential": ("face_hidden",)}
_OUTPUT_NAME = re.compile(r"(?P<morph>.+)[/_.-](?P<face>face_1|face_2|face_hidden)\.\w+")


@dataclass(frozen=True)
class OutputFiles:
    """One tool's output files, by the morph's path and then by the face's name."""

    paths: Mapping[Path, Mapping[str, Path]]

    @property
    def modes(self) -> tuple[Mode, ...]:
        """The modes for which there is at least one file."""
        face_names = {name for files in self.paths.values() for name in files}
        return tuple(mode for mode in MODES if face_names.intersection(FACE_NAMES[mode]))

    def get_paths(self, sample: MorphSample, mode: Mode) -> list[Path | None]:
        """Return the file of each face of `sample` in `mode`, or None for a missing one."""
        return [self.paths.get(sample.path, {}).get(name) for name in FACE_NAMES[mode]]

    def count_missing_files(self, morph_set: MorphSet) -> int:
        return sum(self.get_paths(sample, mode).count(None) for sample in morph_set.samples for mode in self.modes)

    def measure_files(
        self, label: str, mode: Mode, morph_set: MorphSet, embedder: FaceEmbedder, meter: QualityMeter | None
    ) -> Measurements:
        """Score the files of `mode`. Each face is detected and aligned, so the tool may use any size and framing."""

        def read_outputs(sample: MorphSample, _morph: AlignedFace) -> list[DemorpherOutput]:
            paths = self.get_paths(sample, mode)
            if not any(paths):
                return []
            faces = [embedder.read_face(path) if path else None for path in paths]
            return [DemorpherOutput(face.pixels if face else MISSING_CROP, face) for face in faces]

        return measure_outputs(label, mode, read_outputs, morph_set, embedder, meter, is_source_aligned=True)


def find_output_files(directory: Path, morph_paths: Sequence[Path]) -> OutputFiles:
    """Match the files `NAME/face_1.*` or `NAME_face_1.*` in `directory`, and so on, to `morph_paths`.

    NAME is the morph's file name without its suffix, after as many of its directories as make it unique.
    """
    if not morph_paths:
        raise InputError("--outputs needs the morphs that the tool was run on: give a morph set or a table of morphs.")
    if not directory.is_dir():
        raise InputError(f"--outputs {escape_filename(directory)} is not a directory.")
    files_by_name = _index_output_files(directory)
    morph_by_name: dict[tuple[str, ...], Path] = {}
    for morph_path in morph_paths:
        parts = (*morph_path.parent.parts, morph_path.stem)
        name = next((parts[start:] for start in range(len(parts)) if parts[start:] in files_by_name), None)
        if name and morph_by_name.setdefault(name, morph_path) != morph_path:
            raise InputError(
                f"The outputs named {'/'.join(name)!r} fit both {escape_filename(morph_by_name[name])} and "
                f"{escape_filename(morph_path)}: put them in subdirectories that are named as the morphs' are."
            )
    if not morph_by_name:
        stem = escape_filename(morph_paths[0].stem)
        raise InputError(
            f"{escape_filename(directory)} holds no output for any morph: name the files like {stem}/face_1.png or "
            f"{stem}_face_1.png, with face_2 beside it, or with face_hidden."
        )
    return OutputFiles({morph_path: files_by_name[name] for name, morph_path in morph_by_name.items()})


def _index_output_files(directory: Path) -> dict[tuple[str, ...], dict[str, Path]]:
    """Return the output files in `directory` by the parts of the morph's name, and then by the face's name."""
    files_by_name: dict[tuple[str, ...], dict[str, Path]] = {}
    listing = find_files([directory])
    if listing.problems:
        raise InputError(listing.problems[0])
    for file in listing.files:
        match = _OUTPUT_NAME.fullmatch(file.path.relative_to(directory.resolve()).as_posix())
        if not match:
            continue
        files = files_by_name.setdefault(Path(match["morph"]).parts, {})
        if files.setdefault(match["face"], file.path) != file.path:
            raise InputError(f"{file.name} and {escape_filename(files[match['face']])} are the same face: remove one.")
    return files_by_name
