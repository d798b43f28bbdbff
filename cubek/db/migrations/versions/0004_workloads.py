"""How often each model or sweep file calls its problems."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "workloads",
        sa.Column("name_key", sa.String, nullable=False),
        sa.Column("usage", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("name_key", name="pk_workloads"),
    )
