"""A run keeps its warnings, its best checkpoint and its W&B link."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("runs", sa.Column("warnings", sa.JSON, nullable=False, server_default="[]"))
    op.add_column("runs", sa.Column("best", sa.JSON))
    op.add_column("runs", sa.Column("wandb_url", sa.String))
