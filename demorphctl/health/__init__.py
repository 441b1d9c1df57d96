"""Health checks of a workspace and its queue: `status` and `doctor`."""
