"""Apply the Alembic migrations."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection

from demorph_jobs.queue import JobQueue


def upgrade_schema(connection: Connection, queue: JobQueue) -> None:
    """Upgrade to the latest revision in `connection`'s transaction. The first migration creates `queue`'s tables."""
    config = Config(attributes={"connection": connection, "queue": queue})
    migrations_directory = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(migrations_directory).replace("%", "%%"))
    command.upgrade(config, "head")
