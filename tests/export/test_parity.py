import copy
import shutil
import sys

import onnx
import pytest
import torch

from demorph_export.parity import ParityError, compute_max_relative_error, export_with_parity_check
from demorph_export.rewrites import make_batch_axis_dynamic, replace_prelus
from demorphctl.models.manifest import load_model
from demorphctl.training.config import read_training_config
from demorphctl.training.model_export import convert_precision, write_model
from demorphctl.training.networks import DcGan


class StatefulNetwork(torch.nn.Module):
    """Tracing turns `call_count` into a constant, so the exported network computes other outputs."""

    call_count = 0

    def forward(self, values):
        StatefulNetwork.call_count += 1
        return values * StatefulNetwork.call_count


def test_parity_failure_leaves_no_file(tmp_path):
    with pytest.raises(ParityError, match="differs from PyTorch"):
        export_with_parity_check(StatefulNetwork(), [{"values": torch.ones(3)}], tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def exported_model(tmp_path_factory):
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("export")
    config = read_training_config(None, data=directory, preset="compact", widths=(8, 8), encoder="none")
    network = DcGan(config, directory, pretrained=True).eval()
    return write_model(network, config, 0, directory / "model")[0], network, config


@pytest.mark.parametrize("precision", ["fp32-openvino", "bf16", "fp16", "int8"])
def test_converted_precision_must_stay_within_one_grey_level(exported_model, tmp_path, precision):
    model, network, config = exported_model
    model_copies = [load_model(shutil.copytree(model.directory, tmp_path / name)) for name in "ab"]
    perturbed_network = copy.deepcopy(network)
    perturbed_network.generator.head.bias.data += 0.2
    with pytest.raises(ParityError, match="grey levels"):
        convert_precision(model_copies[0], perturbed_network, config, precision)
    assert "openvino_telemetry" not in sys.modules
    if precision != "bf16":  # On a CPU with native bf16, the warp's sampling coordinates are too coarse.
        converted_model, error = convert_precision(model_copies[1], network, config, precision)
        assert converted_model.manifest.precision == precision
        assert 0 < error < 1 / 255


def test_rewrites_preserve_outputs_for_any_batch_size(tmp_path):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.PReLU(8), torch.nn.Flatten())
    network[1].weight.data = torch.linspace(-1.5, 1.5, 8)
    path = tmp_path / "model.onnx"
    export_with_parity_check(network, [{"images": torch.randn(1, 3, 6, 6)}], path)
    model = onnx.load(path)
    for _ in range(2):  # The rewrites are idempotent.
        replace_prelus(model)
        make_batch_axis_dynamic(model)
    onnx.save(model, path)
    assert "PRelu" not in [node.op_type for node in model.graph.node]
    assert compute_max_relative_error(network, path, [{"images": torch.randn(5, 3, 6, 6)}]) < 1e-5
