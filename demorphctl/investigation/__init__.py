"""Queries across cases: face search, case linking, reverse search and statistics."""
