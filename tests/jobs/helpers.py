"""Queue operations in transactions of their own."""


def enqueue_keys(queue, *keys):
    with queue.database.write_transaction() as connection:
        queue.enqueue(connection, keys)


def acknowledge_job(queue, job):
    with queue.database.write_transaction() as connection:
        return queue.acknowledge(connection, job)
