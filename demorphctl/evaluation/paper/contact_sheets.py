"""The contact sheet of an evaluation: seeded cases, with their true faces and each model's outputs."""

from collections.abc import Sequence

from demorphctl.demorphing.contact_sheet import render_contact_sheet
from demorphctl.evaluation.paper.measurements import MISSING_CROP, Measurements
from demorphctl.evaluation.paper.morph_set import MorphSet
from demorphctl.evaluation.paper.output_files import FACE_NAMES
from demorphctl.evaluation.results.document import EvaluationResults
from demorphctl.inputs.generated_images import encode_generated_image


def add_contact_sheet(results: EvaluationResults, morph_set: MorphSet, models: Sequence[Measurements]) -> None:
    """Add one sheet for `models`, which share a mode."""
    mode = models[0].mode
    is_differential = mode == "differential"
    titles = ["morph", "known contributor", "hidden contributor"] if is_differential else ["morph", "BF1", "BF2"]
    titles += [f"{model.label[:22]}: {name}" for model in models for name in FACE_NAMES[mode]]
    rows = []
    for index, sample in morph_set.example_samples.items():
        assert sample.morph is not None
        sources = [morph_set.source_faces[row].pixels for row in sample.source_rows]
        if is_differential and morph_set.choose_reference_contributor(sample) == 1:
            sources.reverse()
        row = [sample.morph.pixels, *sources]
        for model in models:
            row += model.example_crops[index] or [MISSING_CROP] * len(FACE_NAMES[mode])
        rows.append(row)
    title = f"{mode.capitalize()}: {len(rows)} cases drawn by the seed"
    results.contact_sheets[title] = encode_generated_image(render_contact_sheet(titles, rows))
