"""Metrics as pure functions on arrays. Each states its tie rule, and none reads a file or runs a model."""
