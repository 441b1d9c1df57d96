"""The paper's protocol on the sample's faces, with the real detector and matcher."""

import base64
import re
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest

from demorphctl.dcgan.framing import FULL_CROP_FRAMING, Framing
from demorphctl.errors import InputError
from demorphctl.evaluation.casework.rank_tables import add_rank_table
from demorphctl.evaluation.casework.subject_groups import find_photos_by_subject
from demorphctl.evaluation.model_loader import ModelLoader
from demorphctl.evaluation.paper.baselines import find_best_psnr_offset, shift_brightness
from demorphctl.evaluation.paper.measurements import compute_psnr
from demorphctl.evaluation.paper.morph_set import MorphSet, load_morph_set
from demorphctl.evaluation.paper.protocol import add_paper_tables, load_quality_meter
from demorphctl.evaluation.results.document import Estimate, EvaluationResults
from demorphctl.evaluation.workflow import EvaluationOptions, run_evaluation
from demorphctl.inputs.generated_images import is_generated_image
from demorphctl.training.datasets import MorphDataset
from tests.conftest import SAMPLE_DIRECTORY
from tests.sample import GROUND_TRUTH

PORTRAIT_PATHS = dict(list(find_photos_by_subject(SAMPLE_DIRECTORY / "gallery").items())[:7])


@dataclass(frozen=True)
class OracleDemorpher:
    """Outputs the true source faces. In reference-free mode their order is swapped, to exercise the pairing."""

    mode: str
    morph_set: MorphSet
    hidden_index: int | None = None
    """The contributor to output in differential mode. The default is the one who is not the reference."""
    framing: Framing = FULL_CROP_FRAMING

    @property
    def modes(self):
        return (self.mode,)

    def reconstruct(self, morph, reference=None):
        sample = next(sample for sample in self.morph_set.samples if sample.morph is morph)
        if reference is None:
            contributor_indices = [1, 0]
        elif self.hidden_index is not None:
            contributor_indices = [self.hidden_index]
        else:
            contributor_indices = [1 - self.morph_set.choose_reference_contributor(sample)]
        faces = [self.morph_set.source_faces[sample.source_rows[index]] for index in contributor_indices]
        return self.framing.to_aligned_crops(np.array([self.framing.to_network_image(face) for face in faces]), morph)


class BlankDemorpher:
    """Outputs a grey image, in which no face is detected."""

    modes = ("differential",)
    framing = FULL_CROP_FRAMING

    def reconstruct(self, morph, reference=None):
        return [np.full_like(morph.pixels, 128)]


@pytest.fixture(scope="module")
def embedder():
    return ModelLoader("cpu", jobs=1).load_face_embedder(["dlib"])


@pytest.fixture(scope="module")
def morph_set(embedder) -> MorphSet:
    """Eleven morphs of one method. The last is a detection failure."""
    loaded = load_morph_set(MorphDataset(PORTRAIT_PATHS, []), embedder, limit=11, seed=0)
    return replace(loaded, samples=[*loaded.samples[:10], replace(loaded.samples[10], morph=None)])


def get_row(results: EvaluationResults, table_name: str, **keys: str) -> dict[str, Estimate]:
    if table_name.startswith("tmr-"):
        keys.setdefault("impostor", "nearest face")
    (row,) = (row for row in results[table_name].rows if keys.items() <= row.keys.items())
    return row.figures


def test_oracle_with_detector_box_framing_beats_the_baselines_in_every_measure(embedder, morph_set):
    results = EvaluationResults(title="")
    box_framing = Framing(embedder.detector.mtcnn, warped_reference=False)
    detected_set = replace(morph_set, samples=morph_set.samples[:10])
    demorphers = {
        "reference-free box": OracleDemorpher("reference-free", detected_set, framing=box_framing),
        "differential box": OracleDemorpher("differential", detected_set, framing=box_framing),
        "differential crop": OracleDemorpher("differential", detected_set),
    }
    add_paper_tables(results, detected_set, demorphers, embedder, load_quality_meter(results))

    for label, demorpher in demorphers.items():
        baseline_label = "morph twice" if demorpher.mode == "reference-free" else "morph itself"
        oracle = get_row(results, "quality", model=label)
        baseline = get_row(results, "quality", model=baseline_label)
        assert oracle["PSNR"].value > 35 > baseline["PSNR"].value
        assert oracle["SSIM"].value > 0.97 > baseline["SSIM"].value
        oracle = get_row(results, "cross-weighted", model=label)
        baseline = get_row(results, "cross-weighted", model=baseline_label)
        assert all(oracle[metric].value > baseline[metric].value for metric in oracle)
    assert all(gain.value > 0 for row in results["gains"].rows for gain in row.figures.values())
    assert get_row(results, "tmr-reference-free", model="reference-free box")["TMR at 10% FMR"].value == 1
    assert get_row(results, "tmr-differential", model="differential box")["TMR at 10% FMR"].value == 1


def test_only_the_oracle_reaches_the_maximum_match_rate(embedder, morph_set):
    results = EvaluationResults(title="")
    demorphers = {
        "reference-free": OracleDemorpher("reference-free", morph_set),
        "differential": OracleDemorpher("differential", morph_set),
        "blank": BlankDemorpher(),
    }
    add_paper_tables(results, morph_set, demorphers, embedder, meter=None)

    max_rate = pytest.approx(10 / 11)
    assert get_row(results, "tmr-reference-free", model="reference-free")["TMR at 5% FMR"].value == max_rate
    assert get_row(results, "tmr-reference-free", model="reference-free")["TMR at 1% FMR"].note == "sample too small"
    # Each copy's impostor is the other contributor, so its genuine and impostor scores are the same numbers.
    assert get_row(results, "tmr-reference-free", model="morph twice")["TMR at 10% FMR"].value <= 0.1
    assert get_row(results, "tmr-differential", model="differential")["TMR at 10% FMR"].value == max_rate
    assert get_row(results, "tmr-differential", model="blank")["no face"].value == 11
    assert get_row(results, "tmr-differential", model="blank")["TMR at 10% FMR"].value == 0
    assert get_row(results, "distances", model="reference-free")["BF1-OUT1"].value == pytest.approx(0, abs=1e-5)
    assert get_row(results, "distances", model="morph twice")["OUT1-OUT2"].value == pytest.approx(0, abs=1e-5)
    oracle_d_prime = get_row(results, "separation", model="differential")["d'"].value
    assert oracle_d_prime > get_row(results, "separation", model="morph itself")["d'"].value > 0
    for baseline_label in ("morph twice", "lighter and darker"):
        assert all(gain.low > 0 for gain in get_row(results, "gains", baseline=baseline_label).values())
    copy_psnr = get_row(results, "closeness", model="morph twice")["PSNR, dB"].value
    assert get_row(results, "closeness", model="lighter and darker")["PSNR, dB"].value >= copy_psnr - 0.01
    assert get_row(results, "quality", model="reference-free")["SSIM"].note == "not computed"


def test_brightness_baseline_finds_the_offset_with_the_best_psnr(embedder, morph_set):
    sample = replace(morph_set.samples[0], source_rows=(1, 0))
    sources = [sample.morph.with_pixels(pixels) for pixels in shift_brightness(sample.morph.pixels, 13)]
    assert compute_psnr(sources[0].pixels, sample.morph.pixels) == pytest.approx(20 * np.log10(255 / 13), abs=0.5)
    assert find_best_psnr_offset(replace(morph_set, samples=[sample], source_faces=sources), embedder) == 13


def test_rank_table_counts_a_detection_failure_as_a_miss(embedder, morph_set):
    results = EvaluationResults(title="")
    demorphers = {"oracle": OracleDemorpher("differential", morph_set, hidden_index=1)}
    add_rank_table(results, morph_set, demorphers, morph_set.source_embeddings, PORTRAIT_PATHS, {}, embedder)
    assert get_row(results, "ranks", probe="oracle")["rank 1"].value == pytest.approx(10 / 11)
    assert get_row(results, "ranks", probe="untouched photo")["rank 20"].value == pytest.approx(10 / 11)


def test_command_writes_every_table_for_the_bundled_models(cli, tmp_path):
    method_directory = tmp_path / "set" / "<b>$x"  # The method's name needs escaping in HTML and in a plot.
    method_directory.mkdir(parents=True)
    (tmp_path / "london").mkdir()
    morphs = [row for row in GROUND_TRUTH if len(row["enrolled"].split()) == 2][:3]
    for morph in morphs:  # The files are named as in FRLL-Morphs.
        first_id, second_id = (subject_id.removeprefix("S") for subject_id in morph["enrolled"].split())
        shutil.copy(SAMPLE_DIRECTORY / morph["file"], method_directory / f"{first_id}_{second_id}.jpg")
        for subject_id in (first_id, second_id):
            portrait_path = SAMPLE_DIRECTORY / "gallery" / f"S{subject_id}.jpg"
            shutil.copy(portrait_path, tmp_path / "london" / f"{subject_id}_03.jpg")
    output_directory = tmp_path / "output"

    process = cli.with_env(TORCH_HOME=tmp_path / "torch")(
        *("evaluate", "set", "--sources", "london", "--matcher", "dlib", "--output", "output"),
        *("--gallery", "london", "--references", "london", "--split", "all"),
        cwd=tmp_path,
    )

    assert "LPIPS is not computed" in process.stderr
    assert "morph twice" in process.stdout
    assert not (tmp_path / "torch").exists()
    assert not cli.home.exists()
    results = EvaluationResults.model_validate_json((output_directory / "evaluation.json").read_text())
    titles = " ".join(table.title for table in results.tables)
    for numeral in ("II", "III", "IV", "V", "VI", "VII", "VIII", "IX"):
        assert f"Table {numeral}:" in titles
    for table in results.tables:
        assert (output_directory / f"evaluation-{table.name}.csv").is_file()
        row_labels = {label for row in table.rows for label in row.keys.values()}
        assert row_labels & {"morph twice", "morph itself", "untouched photo"}
    quality = get_row(results, "quality", model="compact-reference-free")
    assert 0 < quality["SSIM"].value < 1
    assert quality["FID"].note == quality["LPIPS"].note == "not computed"
    ours = get_row(results, "paper", model="compact-reference-free")
    assert ours["OUT1-OUT2"] == get_row(results, "distances", model="compact-reference-free")["OUT1-OUT2"]
    assert ours["PSNR"] == quality["PSNR"]
    assert ours["differential d'"].value is None
    page = (output_directory / "evaluation.html").read_text()
    assert "<b>" not in page
    assert "<td>dc-GAN paper</td><td>AMSL</td><td>ArcFace</td><td>93.9%</td><td>0.405</td>" in page
    sheets = re.findall(r'class="contact-sheet".*?base64,(.*?)"', page)
    assert [is_generated_image(base64.b64decode(sheet)) for sheet in sheets] == [True, True]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"matchers": ["arcface"]}, "no workspace"),
        ({}, "No matcher is named"),
        ({"matchers": ["dlib"], "dropout": True}, "training run's directory"),
        ({"models": ["mine"], "train_share": 0.99}, "--split all"),
        ({"gallery": SAMPLE_DIRECTORY}, "--references"),
    ],
)
def test_invalid_options_are_rejected(options, expected_message, tmp_path, monkeypatch):
    monkeypatch.setenv("DEMORPHCTL_HOME", str(tmp_path))
    with pytest.raises(InputError, match=expected_message):
        run_evaluation(EvaluationOptions(data=SAMPLE_DIRECTORY / "gallery", **options), ModelLoader("cpu"))
