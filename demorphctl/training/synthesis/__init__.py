"""Morphs, composites and capture effects, made in batches on the training device for every network."""
