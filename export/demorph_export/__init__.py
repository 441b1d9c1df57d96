"""PyTorch to ONNX, with a parity check."""
