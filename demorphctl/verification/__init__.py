"""Verify a workspace against its audit log, and its verdicts against a repeated examination."""
