"""Compare a probe with the gallery. This package computes scores; `decision` applies the thresholds."""
