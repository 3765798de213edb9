"""Where a server keeps its state. The server's tests run on both kinds, through the `backend` fixture."""

from pathlib import Path

import pytest

from flash.server.db.engine import migrate, open_postgres, open_sqlite
from flash.server.storage.object_store import FolderStore
from tests.support.harness.services import BUCKET

SECRET_KEY = "a key for tests of at least 32 characters"
sqlite_only = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


class Files:
    """SQLite and a folder. A test's folder stands for one server's state, on both kinds."""

    name = "sqlite"

    def engine(self, folder):
        return open_sqlite(folder / "flash.db")

    def store(self, folder):
        return FolderStore(folder / "artifacts")

    def variables(self, folder):
        """With which `flash-server` opens the same state."""
        return {"FLASH_DATA_DIR": str(folder), "FLASH_SECRET_KEY": SECRET_KEY}

    def digests(self, folder):
        return {file.name for file in (folder / "artifacts").glob("??/*")}

    def close(self):
        pass


class Servers(Files):
    name = "postgres"

    def __init__(self, postgres, s3, template):
        self.postgres = postgres
        self.s3 = s3
        self._template = template
        self._places = {}
        self._engines = []

    def engine(self, folder):
        self._engines.append(open_postgres(self.variables(folder)["FLASH_DATABASE_URL"]))
        return self._engines[-1]

    def store(self, folder):
        from flash.server.storage.s3 import S3Store

        return S3Store(self.variables(folder)["FLASH_ARTIFACTS_URL"])

    def variables(self, folder):
        if folder not in self._places:
            database = self.postgres.create(self._template)
            self._places[folder] = database, self.s3.new_url()
            self.postgres.execute(f"UPDATE plane SET id = '{database[-10:]}'", database)
        database, bucket = self._places[folder]
        own = {"FLASH_DATABASE_URL": self.postgres.url(database), "FLASH_ARTIFACTS_URL": bucket}
        return super().variables(folder) | self.s3.variables | own

    def digests(self, folder):
        prefix = self.variables(folder)["FLASH_ARTIFACTS_URL"].rpartition("/")[2]
        listed = self.s3.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{prefix}/")
        return {Path(one["Key"]).name for one in listed.get("Contents", [])}

    def close(self):
        for engine in self._engines:
            engine.dispose()


def migrated_template(postgres):
    """Copying it is quicker than migrating each database."""
    name = postgres.create()
    engine = open_postgres(postgres.url(name))
    migrate(engine)
    engine.dispose()
    return name
