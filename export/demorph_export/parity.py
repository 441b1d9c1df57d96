"""ONNX export with a parity check: the file is kept only if ONNX Runtime reproduces PyTorch's outputs."""

import logging
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # only read while the library loads

import onnxruntime as ort

__all__ = ["ort"]

BATCH_AXIS = "batch"
"""The name of a first axis that may have any size."""
TOLERANCE = 2e-3
"""The largest difference allowed in any output value, as a fraction of that output's largest absolute value."""


class ParityError(Exception):
    """The exported network's outputs differ from the original's by more than the tolerance."""


def export_with_parity_check(
    network: torch.nn.Module,
    examples: Sequence[Mapping[str, torch.Tensor]],
    path: Path,
    dynamic_shapes: Any = None,
    optimized_network: torch.nn.Module | None = None,
) -> float:
    """Export `network` to `path`, and return the largest relative error, or raise `ParityError`.

    The first of `examples` is traced, and all are compared. `network` is put in evaluation mode, which disables
    dropout. If `optimized_network` is given, it is exported instead, and compared with the outputs of `network`.
    """
    network.eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            (optimized_network or network).eval(),
            tuple(examples[0].values()),
            input_names=list(examples[0]),
            dynamic_shapes=dynamic_shapes,
            opset_version=20,
            verbose=False,
        )
    assert program is not None
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory) / path.name
        onnx.save(strip_debug_metadata(program.model_proto), temporary_path)
        error = compute_max_relative_error(network, temporary_path, examples)
        if not error <= TOLERANCE:  # also true for NaN
            raise ParityError(f"{path.name} differs from PyTorch by {error:.2g}, and {TOLERANCE:g} is allowed")
        temporary_path.replace(path)
    return error


def compute_max_relative_error(
    network: torch.nn.Module, path: Path, examples: Sequence[Mapping[str, torch.Tensor]]
) -> float:
    """Return the largest relative difference between `network` and the ONNX model at `path` on `examples`."""
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    errors = []
    for example in examples:
        with torch.no_grad():
            outputs = network(*example.values())
        expected = [output.numpy() for output in (outputs if isinstance(outputs, tuple) else (outputs,))]
        actual = session.run(None, {tensor.name: example[tensor.name].numpy() for tensor in session.get_inputs()})
        for actual_output, expected_output in zip(actual, expected, strict=True):
            errors.append(np.abs(actual_output - expected_output).max() / max(np.abs(expected_output).max(), 1e-6))
    return float(np.max(errors))


def strip_debug_metadata(model: onnx.ModelProto) -> onnx.ModelProto:
    """Remove the exporter's stack traces, which hold paths of the exporting machine, from `model` and return it."""
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    return model
