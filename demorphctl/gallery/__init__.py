"""The enrolled subjects: enrolment, corrections, the shared template snapshot and quality checks."""
