"""dc-GAN inference on ONNX Runtime: reconstruct the faces of a morph's contributors."""
