"""The gallery audit, which finds duplicate enrolments, mixed identities and morphed portraits.

`anomalies` queues an audit and stores its results, `audit_step` is the job that a worker runs, and `checker` checks
one subject. The command is `worker.gallery_audit`, because it starts workers.
"""
