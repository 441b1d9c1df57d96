"""The `standard` dc-GAN: one generator for both modes, its discriminator and its training step."""
