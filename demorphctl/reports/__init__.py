"""The HTML report for examiners, the case bundle for courts, and the templates that the web interface shares."""
