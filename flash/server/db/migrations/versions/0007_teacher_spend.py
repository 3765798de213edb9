"""An attempt counts what it has paid to a teacher's API."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("attempts", sa.Column("teacher_usd", sa.Double, nullable=False, server_default="0"))
