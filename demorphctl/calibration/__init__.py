"""Fit and store the score thresholds that keep a gallery's false-lead rate (FPIR) at or below a target."""
