"""Alembic's entry point. `flash.server.database.migrate` supplies the connection."""

from alembic import context

from flash.server import account_tables, artifact_tables, pool_tables, tables  # noqa: F401
from flash.server.columns import Base
from flash.server.deploying import tables as deployment_tables  # noqa: F401

context.configure(context.config.attributes["connection"], target_metadata=Base.metadata, render_as_batch=True)
with context.begin_transaction():
    context.run_migrations()
