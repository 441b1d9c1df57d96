"""Conversion of an ONNX model to fp16 or int8. The caller must check the accuracy of the result."""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

from demorph_export.parity import ort, strip_debug_metadata

EMBEDDING_OPERATORS = ("Conv", "Add", "Relu", "Clip", "MaxPool", "AveragePool", "Pad")
"""The operators to quantize in a face embedding network. Its dense layers are cheap, and sensitive to rounding."""
MIN_INT8_COSINE = 0.985
"""The mean between a face's fp32 and int8 embeddings. Two capture sessions of one subject have about 0.5."""


def convert_to_fp16(path: Path) -> None:
    """Convert the model at `path` in place to fp16, which can overflow. Its inputs and outputs stay fp32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(path), keep_io_types=True))
    model.topological_sort()
    onnx.save(model.model, path)


class _CalibrationDataReader:
    """Adapts an iterator of input feeds to the interface that `quantize_static` requires."""

    def __init__(self, feeds: Iterator[dict[str, np.ndarray]]) -> None:
        self._feeds = feeds

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantize_to_int8(
    source: Path,
    target: Path,
    examples: Iterable[Sequence[np.ndarray]],
    operators: Sequence[str],
    float_convolution_counts: tuple[int, int] = (0, 0),
) -> None:
    """Write to `target` a copy of the model `source` in which `operators` have 8-bit weights and activations.

    Each item of `examples` holds one array per model input; they set the range of each activation.
    `float_convolution_counts` is the number of first and of last convolutions that stay in floating point.
    """
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    with tempfile.TemporaryDirectory(dir=target.parent) as temporary_directory:
        folded_path = Path(temporary_directory, "folded.onnx")
        quantized_path = Path(temporary_directory, "int8.onnx")

        # Creating this session writes the constant-folded model to `folded_path`.
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded_path)
        session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
        input_names = [model_input.name for model_input in session.get_inputs()]
        del session

        model = onnx.load(folded_path)
        for node in model.graph.node:  # Node names are optional, but nodes are excluded by name.
            node.name = node.output[0]
        convolutions = [node.name for node in model.graph.node if node.op_type == "Conv"]
        first_count, last_count = float_convolution_counts
        excluded_nodes = convolutions[:first_count] + convolutions[len(convolutions) - last_count :]

        logging.disable(logging.WARNING)  # `quantize_static` recommends the folding that was done above.
        try:
            quantize_static(
                model,
                quantized_path,
                _CalibrationDataReader(dict(zip(input_names, inputs, strict=True)) for inputs in examples),
                QuantFormat.QDQ,
                op_types_to_quantize=list(operators),
                nodes_to_exclude=excluded_nodes,
                per_channel=True,
                reduce_range=True,  # With full 8-bit weights, a CPU without VNNI overflows and gives other results.
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QInt8,
            )
        finally:
            logging.disable(logging.NOTSET)
        onnx.save(strip_debug_metadata(onnx.load(quantized_path)), target)
