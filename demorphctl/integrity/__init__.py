"""Tamper evidence for the database: the audit log, and the record digests and table checksums that it holds."""
