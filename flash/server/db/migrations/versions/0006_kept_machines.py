"""A rented machine can be kept for its organisation's next run."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("machines", sa.Column("build", sa.String))
    op.add_column("machines", sa.Column("kept_until", sa.DateTime(timezone=True)))
    op.add_column("machines", sa.Column("next_token_hash", sa.String))
    op.add_column("machines", sa.Column("polled_at", sa.DateTime(timezone=True)))
    op.create_index("ix_machines_next_token_hash", "machines", ["next_token_hash"])
