"""Training and export of dc-GAN in PyTorch. It needs the extra `train`, and casework never imports it."""
