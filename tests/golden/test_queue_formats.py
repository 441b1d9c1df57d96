"""Queued tasks and maintenance job keys, which may wait in a workspace across an upgrade."""

import re

from demorphctl.workspace.maintenance_jobs import MaintenanceJob, start_maintenance

TASK_DATA = (
    b'{"__huey__": "message", "value": {"id": "ID", "name": "demorph_jobs.queue.job", "retries": 0, "retry_delay": 0, '
    b'"priority": 0, "args": ["fad8fbc119a7f857"], "kwargs": {}, "retry_backoff": 0}}'
)


def test_new_task_has_the_bytes_of_a_stored_task(stored_workspace):
    with stored_workspace.write_transaction() as connection:
        stored_workspace.queue.enqueue(connection, ["fad8fbc119a7f857"])
        tasks = connection.exec_driver_sql("select queue, data from task").all()
    normalized_tasks = [(queue, re.sub(rb"[0-9a-f-]{36}", b"ID", data)) for queue, data in tasks]
    assert normalized_tasks == [("jobs", TASK_DATA), ("jobs", TASK_DATA)]


def test_stored_task_is_readable(stored_workspace):
    with stored_workspace.read_transaction() as connection:
        assert list(stored_workspace.queue.iter_keys(connection)) == [(1, "fad8fbc119a7f857")]


def test_maintenance_job_keys(stored_workspace):
    with stored_workspace.write_transaction() as connection:
        start_maintenance(stored_workspace, connection, "audit", 3, 5)
        tasks = sorted(stored_workspace.queue.iter_keys(connection))
    assert [key for _, key in tasks[1:]] == [
        "audit:3:5::2",
        "audit:3:5:2:4",
        "audit:3:5:4:6",
        "audit:3:5:6:8",
        "audit:3:5:8:a",
        "audit:3:5:a:c",
        "audit:3:5:c:e",
        "audit:3:5:e:g",
    ]


def test_maintenance_job_key_is_parsed():
    job = MaintenanceJob.from_key("cold:3:5:2f:4")
    assert job == MaintenanceJob(kind="cold", since_revision=3, until_revision=5, after_id="2f", before_id="4")
    assert job.key == "cold:3:5:2f:4"
    assert MaintenanceJob.from_key("fad8fbc119a7f857") is None
