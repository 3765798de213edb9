"""A pool member names the key that it joined with, so that revoking the key ends its membership."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("pool_members", sa.Column("key_id", sa.String))
