import pytest
from sqlalchemy import URL, make_url

from demorph_jobs.database import Database
from demorph_jobs.queue import JobQueue


@pytest.fixture(params=["sqlite", "postgresql"])
def queue(request, tmp_path):
    """Yield an empty queue on each database, with a table `results` that rejects a second result for a key."""
    if request.param == "sqlite":
        url = URL.create("sqlite", database=str(tmp_path / "queue.db"))
    else:
        url = make_url(request.getfixturevalue("postgres").create_database()).set(drivername="postgresql+psycopg")
    queue = JobQueue(Database(url))
    if request.param == "sqlite":
        with queue.database.engine.connect() as connection:
            connection.exec_driver_sql("pragma journal_mode = wal")
    with queue.database.write_transaction() as connection:
        queue.create_tables(connection)
        connection.exec_driver_sql("create table results (key text primary key, result text)")
    yield queue
    queue.database.close()
