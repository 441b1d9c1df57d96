"""The `standard` demorpher's export and runtime, with seeded random weights at a small width."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image

from demorph_export.parity import ParityError
from demorphctl import api
from demorphctl.dcgan import standard
from demorphctl.dcgan.loading import load_demorpher
from demorphctl.dcgan.pooling import draw_pooled_face
from demorphctl.errors import InputError, ModelError
from demorphctl.evaluation.model_loader import ModelLoader
from demorphctl.evaluation.paper.morph_set import load_morph_set
from demorphctl.evaluation.paper.protocol import add_paper_tables
from demorphctl.evaluation.results.document import EvaluationResults
from demorphctl.faces.embedding import load_embedding_model
from demorphctl.faces.landmarks import CONTROL_POINTS
from demorphctl.faces.regions import replace_background
from demorphctl.models import manifest as manifest_module
from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY, MODES, load_model, write_manifest
from demorphctl.models.runtime import Network, Runtime
from demorphctl.morphs.blend import MorphParameters, morph_faces
from demorphctl.training.datasets import MorphDataset
from demorphctl.training.standard import export
from demorphctl.training.standard.generator import GeneratorInput, StandardGenerator
from demorphctl.training.synthesis.morphing import Synthesizer
from demorphctl.workspace.model_store import install_model
from tests.conftest import SAMPLE_DIRECTORY
from tests.sample import compute_embedding, load_sample_face, load_sample_models, load_sample_portrait

MORPH_FILE = "flagged/photo-06.jpg"
REFERENCE_FILE = "live/S006.jpg"
METADATA = {"step_count": 0, "licence": "none", "training_data": "none"}


def get_shape(face):
    return face.landmarks[[*CONTROL_POINTS, 4]]


@pytest.fixture(scope="module")
def mean_landmarks():
    return get_shape(load_sample_portrait("S001"))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A random linear map from a thumbnail to the encoder's 514 outputs."""
    weights = np.random.default_rng(0).normal(0, 0.005, (3 * 8 * 8, 514)).astype(np.float32)
    nodes = [
        helper.make_node("AveragePool", ["image"], ["thumbnail"], kernel_shape=[14, 14], strides=[14, 14]),
        helper.make_node("Flatten", ["thumbnail"], ["vector"]),
        helper.make_node("MatMul", ["vector", "weights"], ["output"]),
    ]
    inputs = [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 112, 112])]
    outputs = [helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, [1, 514])]
    graph = helper.make_graph(nodes, "encoder", inputs, outputs, [numpy_helper.from_array(weights, "weights")])
    directory = tmp_path_factory.mktemp("encoder")
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), directory / "e.onnx")
    manifest = load_model(BUNDLED_MODELS_DIRECTORY / "mixture").manifest
    return write_manifest(directory, manifest.model_copy(update={"name": "linear", "files": {}, "int8": None}))


@pytest.fixture(scope="module")
def generator(mean_landmarks):
    torch.manual_seed(0)
    flow_basis = Synthesizer(mean_landmarks, torch.device("cpu")).compute_flow_basis()
    network = StandardGenerator(flow_basis, widths=(4, 8, 8, 8, 8)).eval()
    # The heads start near zero, where every face is the morph and a wrong input would go unnoticed.
    for head in (network.identity_head, network.image_head, network.shape_head):
        torch.nn.init.normal_(head.weight, std=0.02)
    return network


@pytest.fixture(scope="module")
def model(generator, encoder, mean_landmarks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "standard"
    return export.export_standard_model(generator, encoder, mean_landmarks, directory, **METADATA)[0]


@pytest.fixture
def network_calls(monkeypatch):
    """Return a list that records the `Network` of each inference."""
    calls = []
    run_network = Network.__call__

    def record_call(network, *inputs):
        calls.append(network)
        return run_network(network, *inputs)

    monkeypatch.setattr(Network, "__call__", record_call)
    return calls


def compute_mean_difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second)).mean()


@pytest.mark.parametrize("separation", [None, 0.2, 0.9])
def test_runtime_draws_the_same_faces_as_pytorch(model, generator, encoder, mean_landmarks, separation):
    morph = load_sample_face(MORPH_FILE)
    reference = load_sample_face(REFERENCE_FILE) if separation is None else None
    conditioning, _ = standard.build_down_path_inputs(load_embedding_model(encoder, Runtime()), morph, reference)
    shapes = np.array([[get_shape(morph) - mean_landmarks, get_shape(reference or morph) - get_shape(morph)]])
    arrays = conditioning._asdict() | {"shapes": shapes}
    with torch.no_grad():
        images = generator(GeneratorInput(**{name: torch.tensor(array) for name, array in arrays.items()}), separation)

    crops = load_demorpher(model, Runtime()).reconstruct(morph, reference, separation=separation)

    for crop, image in zip(crops, images, strict=True):
        assert compute_mean_difference(crop, 255 * image[0].permute(1, 2, 0).clamp(0, 1).numpy()) < 0.3
        assert compute_mean_difference(crop, morph.pixels) > 2


def test_large_weights_are_stored_as_float16(model):
    for filename in (standard.DOWN_PATH_FILENAME, standard.UP_PATH_FILENAME):
        arrays = map(numpy_helper.to_array, onnx.load(model.get_file_path(filename)).graph.initializer)
        assert {array.dtype.name for array in arrays if array.size >= 1024} == {"float16"}


def test_export_rejects_faces_that_differ_from_pytorch():
    face = load_sample_face(MORPH_FILE)
    image = torch.tensor(face.pixels).permute(2, 0, 1)[None] / 255
    assert export._validate_faces([face], image) < 1e-6
    for expected_image in (image - 2 / 255, image * torch.nan):
        with pytest.raises(ParityError, match="differs from PyTorch"):
            export._validate_faces([face], expected_image)


def test_export_rejects_an_encoder_without_an_axis(generator, mean_landmarks, tmp_path):
    matcher = load_model(BUNDLED_MODELS_DIRECTORY / "second-matcher")
    with pytest.raises(ModelError, match="128 outputs"):
        export.export_standard_model(generator, matcher, mean_landmarks, tmp_path / "model", **METADATA)
    assert not (tmp_path / "model").exists()


def test_search_encoder_and_down_path_run_once_for_a_photo(model, encoder, network_calls):
    search_encoder = load_embedding_model(encoder, Runtime())
    demorpher = load_demorpher(model, Runtime(), search_encoder)
    morph = load_sample_face(MORPH_FILE)
    reference = load_sample_face(REFERENCE_FILE)
    embeddings = [search_encoder.embed_with_flip(morph)[:256], search_encoder.embed_with_flip(reference)[:256]]
    network_calls.clear()

    demorpher.reconstruct(morph)
    down_path, up_path, _ = network_calls
    # A gallery portrait is a new object, whose embedding comes from its stored template.
    (crop,) = demorpher.reconstruct(morph, reference.with_pixels(reference.pixels), embeddings)

    assert network_calls == [down_path, up_path, up_path, down_path, up_path]
    assert np.array_equal(crop, load_demorpher(model, Runtime()).reconstruct(morph, reference)[0])


def test_bundled_model_shares_its_encoder_and_is_installed_whole(model, encoder, workspace, tmp_path, monkeypatch):
    bundled_directory = tmp_path / "bundled"
    shutil.copytree(encoder.directory, bundled_directory / "linear")
    shutil.copytree(model.directory, bundled_directory / "standard", ignore=shutil.ignore_patterns("e.onnx"))
    monkeypatch.setattr(manifest_module, "BUNDLED_MODELS_DIRECTORY", bundled_directory)
    morph = load_sample_face(MORPH_FILE)

    bundled = load_model(bundled_directory / "standard")
    crops = load_demorpher(bundled, Runtime()).reconstruct(morph)
    installed = install_model(workspace, None, bundled.directory)
    shutil.rmtree(bundled_directory)

    assert load_model(installed.directory).sha256 == model.sha256
    assert np.array_equal(crops, load_demorpher(installed, Runtime()).reconstruct(morph))


def test_separation_sets_the_distance_between_the_faces(model, cli, tmp_path):
    morph_path = SAMPLE_DIRECTORY / MORPH_FILE
    differences = [
        compute_mean_difference(*api.demorph_image(morph_path, model=model.directory, separation=value).faces.values())
        for value in (0, 0.2, None, 1)
    ]
    assert differences[0] == 0
    assert differences == sorted(set(differences))
    for separation in (-0.1, 1.1, float("nan")):
        with pytest.raises(InputError, match="from 0 to 1"):
            api.demorph_image(morph_path, model=model.directory, separation=separation)

    process = cli("demorph", morph_path, "--model", model.directory, "--separation", 0, "--output", tmp_path)
    first_path, second_path, _ = process.stdout.splitlines()
    with Image.open(first_path) as first, Image.open(second_path) as second:
        assert compute_mean_difference(first, second) == 0


def test_model_use_binds_both_modes(model, populated_cli):
    populated_cli("model", "use", model.directory)
    (line,) = (line for line in populated_cli("model", "list").stdout.splitlines() if line.startswith("standard-"))
    assert line.split()[1:4] == ["both", "in", "use"]
    with api.Workspace.open(populated_cli.home, jobs=1) as workspace:
        result = api.examine(workspace, SAMPLE_DIRECTORY / MORPH_FILE, "S006", SAMPLE_DIRECTORY / REFERENCE_FILE)
    assert [result.models[mode] for mode in MODES] == [model.sha256] * 2
    assert {"face_1", "face_2", "face_hidden"} <= result.images.keys()


def test_evaluation_measures_both_modes(model):
    loader = ModelLoader("cpu", jobs=1)
    embedder = loader.load_face_embedder(["dlib"])
    portraits = {name: [SAMPLE_DIRECTORY / "gallery" / f"{name}.jpg"] for name in ("S001", "S002", "S003")}
    morph_set = load_morph_set(MorphDataset(portraits, []), embedder, limit=1, seed=0)
    results = EvaluationResults(title="")
    add_paper_tables(results, morph_set, loader.load_demorphers([str(model.directory)]), embedder, meter=None)
    assert {row.keys["mode"] for row in results["closeness"].rows if row.keys["model"] == "standard"} == set(MODES)


@pytest.mark.parametrize("change", [{"separation": None}, {"face_encoder": None}, {"mode": "differential"}])
def test_inconsistent_manifest_is_rejected(model, tmp_path, change):
    content = json.loads((model.directory / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(content | change))
    with pytest.raises(ModelError, match="separation"):
        load_model(tmp_path)


def test_pooled_face_has_the_mean_identity_and_more_certainty(model, monkeypatch):
    demorpher = load_demorpher(model, Runtime())
    detector = load_sample_models().detector
    case = (load_sample_face(MORPH_FILE), load_sample_face(REFERENCE_FILE))
    other_case = (load_sample_face("flagged/photo-02.jpg"), load_sample_face("live/S010.jpg"))
    single_face = replace_background(detector.fit_landmarks(demorpher.reconstruct(*case)[0]))
    assert compute_mean_difference(draw_pooled_face(demorpher, detector, [case]), single_face) < 0.01
    assert compute_mean_difference(draw_pooled_face(demorpher, detector, [case] * 4), single_face) > 0.02

    drawn = []
    monkeypatch.setattr(demorpher, "draw_face", lambda *arguments: drawn.append(arguments) or case[0].pixels)
    draw_pooled_face(demorpher, detector, [other_case, case, case, case])
    ((photo, identity, certainty),) = drawn
    total = 3 * demorpher.encode_photo(*case).hidden_identity + demorpher.encode_photo(*other_case).hidden_identity
    assert photo.face is case[0]
    assert identity == pytest.approx(standard.normalize_identity(total), abs=1e-6)
    assert certainty == 0.5


def test_pooled_face_of_the_bundled_model_is_nearer_to_the_hidden_person_than_its_cases():
    models = load_sample_models()
    hidden = load_sample_portrait("S012")
    cases = [
        (morph_faces(load_sample_portrait(name), hidden, MorphParameters()), load_sample_face(f"live/{name}.jpg"))
        for name in ("S001", "S002", "S005", "S006")
    ]

    def compute_hidden_similarity(selected_cases):
        crop = draw_pooled_face(models.differential, models.detector, selected_cases)
        return compute_embedding(models.detector.fit_landmarks(crop)) @ compute_embedding(hidden)

    assert compute_hidden_similarity(cases) > np.mean([compute_hidden_similarity([case]) for case in cases])
