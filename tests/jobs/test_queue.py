"""The contract of the queue, on SQLite and on PostgreSQL."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy.exc import OperationalError

from demorph_jobs.database import Database
from tests.jobs.helpers import acknowledge_job, enqueue_keys

# PostgreSQL blocks a writer until it gets the lock, so `Database` never retries one.
sqlite_only = pytest.mark.parametrize("queue", ["sqlite"], indirect=True)


def test_task_is_stored_as_json_in_huey_table(queue):
    enqueue_keys(queue, "ключ'; --")
    assert json.loads(queue.huey.storage.enqueued_items()[0])["value"]["args"] == ["ключ'; --"]
    assert [task.args for task in queue.huey.pending()] == [("ключ'; --",)]


def test_queue_operations_roll_back_with_their_transaction(queue):
    with pytest.raises(KeyboardInterrupt), queue.database.write_transaction() as connection:
        queue.enqueue(connection, ["rolled back"])
        raise KeyboardInterrupt
    enqueue_keys(queue, "committed")
    job = queue.reserve("owner")
    with pytest.raises(KeyboardInterrupt), queue.database.write_transaction() as connection:
        assert queue.acknowledge(connection, job)
        raise KeyboardInterrupt
    assert job.key == "committed"
    assert queue.storage.count_unfinished(10) == 1


def test_concurrent_workers_never_reserve_the_same_job(queue):
    keys = [str(index) for index in range(120)]
    enqueue_keys(queue, *keys)

    def reserve_all(lease_owner):
        return [job.key for job in iter(lambda: queue.reserve(lease_owner), None)]

    with ThreadPoolExecutor(4) as pool:
        keys_by_owner = pool.map(reserve_all, "abcd")
    assert sorted(key for owner_keys in keys_by_owner for key in owner_keys) == sorted(keys)


@sqlite_only
def test_transaction_fails_after_lock_timeout(queue):
    with (
        closing(Database(queue.database.url, lock_timeout_seconds=0)) as database,
        queue.database.write_transaction(),
        pytest.raises(OperationalError, match="locked"),
        database.write_transaction(),
    ):
        pass


@sqlite_only
def test_transaction_waits_for_a_lock_held_for_a_minute(queue, monkeypatch):
    elapsed_seconds = 0
    with ExitStack() as lock:
        lock.enter_context(queue.database.write_transaction())

        def advance_clock(_seconds):
            nonlocal elapsed_seconds
            elapsed_seconds += 30
            if elapsed_seconds > 60:
                lock.close()

        fake_time = SimpleNamespace(monotonic=lambda: elapsed_seconds, sleep=advance_clock)
        monkeypatch.setattr("demorph_jobs.database.time", fake_time)
        enqueue_keys(queue, "key")
    assert elapsed_seconds > 60
    assert queue.storage.count_unfinished(10) == 1


OPERATIONS = st.sampled_from(["enqueue", "reserve", "acknowledge", "expire", "renew", "release", "fail", "to_back"])


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(OPERATIONS, st.integers(0, 7)), min_size=10, max_size=40))
def test_queue_matches_reference_model(queue, steps):
    """Only the latest lease of a job is valid, free jobs are reserved in order, and no job is lost or duplicated."""
    queue.huey.storage.flush_queue()
    sort_keys = {}  # For each unfinished job: (times moved to the back, enqueue step).
    failure_counts = {}
    valid_jobs = {}
    leased_keys = set()
    reserved_jobs = []
    for step_index, (operation, job_offset) in enumerate([("enqueue", 0), ("reserve", 0), *steps]):
        job = reserved_jobs[-1 - job_offset % len(reserved_jobs)] if reserved_jobs else None
        is_valid = job is not None and valid_jobs.get(job.key) == job
        if operation == "enqueue":
            key = str(step_index)
            enqueue_keys(queue, key)
            sort_keys[key] = (0, step_index)
            failure_counts[key] = 0
        elif operation == "reserve":
            expected_key = min(sort_keys.keys() - leased_keys, key=sort_keys.get, default=None)
            job = queue.reserve("owner")
            assert (job.key if job else None) == expected_key
            if job:
                assert job.receipt.failed_attempt_count == failure_counts[job.key]
                valid_jobs[job.key] = job
                leased_keys.add(job.key)
                reserved_jobs.append(job)
        elif operation == "acknowledge":
            assert acknowledge_job(queue, job) == is_valid
            if is_valid:
                del sort_keys[job.key]
                del valid_jobs[job.key]
        elif operation == "expire":
            assert queue.storage.touch(job.receipt, -1) == is_valid
            if is_valid:
                leased_keys.discard(job.key)
        elif operation == "renew":
            assert queue.storage.touch(job.receipt, 3600) == is_valid
            if is_valid:
                leased_keys.add(job.key)
        else:
            failure = "crashed" if operation == "fail" else None
            assert queue.storage.release(job.receipt, failure=failure, to_back=operation == "to_back") == is_valid
            if is_valid:
                del valid_jobs[job.key]
                leased_keys.discard(job.key)
                if operation == "fail":
                    failure_counts[job.key] += 1
                elif operation == "to_back":
                    move_count, enqueue_step = sort_keys[job.key]
                    sort_keys[job.key] = (move_count + 1, enqueue_step)
        assert queue.storage.count_unfinished(100) == len(sort_keys)
