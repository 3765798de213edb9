"""The plane stores the settings whose absence would lose something, and the key that each pool member joined with."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("pool_members", sa.Column("key_id", sa.String))
    op.add_column("plane", sa.Column("keep_checkpoint_days", sa.Double))
    op.add_column("plane", sa.Column("retention_unknown_until", sa.DateTime(timezone=True)))
    op.add_column("plane", sa.Column("artifacts_url", sa.String))
    op.add_column("plane", sa.Column("needs_secret_key", sa.Boolean, nullable=False, server_default=sa.false()))
    op.execute("UPDATE plane SET retention_unknown_until = (SELECT max(created_at) FROM runs)")
