"""Face detection, landmark fitting, alignment and embedding."""
