"""The keys of a machine's SSH forward, until when a worker may go on without the server, and when it has parked."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    """Adds the columns."""
    op.add_column("machines", sa.Column("ssh_client_key", sa.String))
    op.add_column("machines", sa.Column("ssh_host_key", sa.String))
    op.add_column("machines", sa.Column("parked_at", sa.DateTime(timezone=True)))
    op.add_column("attempts", sa.Column("silent_since", sa.DateTime(timezone=True)))
    op.add_column("attempts", sa.Column("offline_until", sa.DateTime(timezone=True)))
