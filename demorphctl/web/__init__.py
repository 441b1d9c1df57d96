"""The examiners' desk: a Flask application over a workspace. It needs the extra `desk`; casework does not."""
