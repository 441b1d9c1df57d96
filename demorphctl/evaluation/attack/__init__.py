"""Morphing attack potential (MAP), in the terms of ISO/IEC 20059 clauses 3 and 4."""
