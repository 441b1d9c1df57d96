"""Batch demorphing of flagged passport photos."""
