"""Erase cases, subjects and portraits, so that none of their data remains in the workspace."""
