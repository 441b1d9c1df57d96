"""The mixture encoder: its network, its losses and its training step."""
