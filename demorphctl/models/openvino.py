"""CPU inference of large networks with OpenVINO.

ONNX Runtime's CPU provider has no bf16 convolutions and does not fuse group normalisation, and its OpenVINO provider
offers no device on AMD processors.
"""

import sys
from pathlib import Path

import numpy as np

from demorphctl.errors import require_extra
from demorphctl.models.runtime import Network

OPENVINO_PRECISION_HINTS = {"bf16": "bf16", "fp32-openvino": "f32"}
"""OpenVINO's precision hint for each manifest precision that runs on OpenVINO."""


class OpenVinoNetwork:
    """An ONNX file compiled by OpenVINO, with the interface of `Network`. A CPU without bf16 support uses fp32."""

    def __init__(self, path: Path, thread_count: int, precision: str) -> None:
        # `import openvino` imports the model converter, which starts telemetry. This entry blocks that import.
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
        with require_extra("openvino"):
            import openvino
        config = {
            "INFERENCE_PRECISION_HINT": OPENVINO_PRECISION_HINTS[precision],
            "INFERENCE_NUM_THREADS": thread_count,
            "ENABLE_CPU_PINNING": False,  # With pinning, all workers would use the same core.
        }
        self._model = openvino.Core().compile_model(path, "CPU", config)

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return list(self._model.create_infer_request().infer(inputs).values())

    def run_after(self, upstream: Network, values: np.ndarray) -> np.ndarray:
        """Return this network's first output for the inputs `values` and `upstream(values)`."""
        return self(values, *upstream(values))[0]
