"""Alembic's entry point. It runs in the transaction that `upgrade_schema` has opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
