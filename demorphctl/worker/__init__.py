"""The worker processes that run the queued jobs."""
