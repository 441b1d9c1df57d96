"""A Huey queue with leases, and the supervision of worker processes."""
