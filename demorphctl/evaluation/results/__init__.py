"""The tables and plots of an evaluation, and their output as JSON, CSV and HTML."""
