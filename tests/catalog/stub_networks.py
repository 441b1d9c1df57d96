"""Stub networks with random weights and the input and output shapes of published matchers."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from demorphctl.catalog.published_models import PUBLISHED_MATCHERS


def write_stub_network(path: Path, size: int = 112) -> Path:
    """Write a random linear projection, whose output depends on every pixel and channel, to `path`."""
    weights = np.random.default_rng(0).normal(size=(3 * size * size, 32)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["face"], ["flat"]), helper.make_node("MatMul", ["flat", "w"], ["embedding"])],
        "stub",
        [helper.make_tensor_value_info("face", TensorProto.FLOAT, [1, 3, size, size])],
        [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, [1, 32])],
        [numpy_helper.from_array(weights, "w")],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def patch_published_hashes(monkeypatch: pytest.MonkeyPatch, name: str, **files: Path) -> None:
    """Set the fields `sha256` and `archive_sha256` of the catalog entry `name` to the hashes of `files`."""
    hashes = {field: hashlib.sha256(path.read_bytes()).hexdigest() for field, path in files.items()}
    monkeypatch.setitem(PUBLISHED_MATCHERS, name, replace(PUBLISHED_MATCHERS[name], **hashes))
