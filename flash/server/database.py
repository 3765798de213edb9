"""Opens the database and brings it to the current schema."""

from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, create_engine, event

from flash.core.errors import FlashError


def open_sqlite(file: Path) -> Engine:
    # It holds the secrets of runs: others may not read it, errors do not quote it, and deleted rows are overwritten.
    if not file.exists():
        file.touch(mode=0o600)
    file.chmod(0o600)
    engine = create_engine(URL.create("sqlite", database=str(file)), connect_args={"timeout": 60}, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.isolation_level = None  # Transactions are begun below, not by the driver.
        for pragma in ("journal_mode=WAL", "synchronous=NORMAL", "foreign_keys=ON", "secure_delete=ON"):
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # With the write lock taken first, a transaction never acts on a row that another has changed since.
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    return engine


def migrate(engine: Engine) -> None:
    config = Config()
    config.set_main_option("script_location", "flash.server:migrations")
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise FlashError(f"{engine.url.database} was written by a newer Flash; upgrade to open it") from error
