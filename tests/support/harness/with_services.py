"""`python -m tests.support.harness.with_services COMMAND...` gives it an empty PostgreSQL database and S3 bucket."""

import os
import secrets
import subprocess
import sys
from contextlib import closing

from tests.support.harness.services import S3, Postgres

if __name__ == "__main__":
    with closing(Postgres(durable=True)) as postgres, closing(S3()) as s3:
        own = {"FLASH_DATABASE_URL": postgres.url(postgres.create()), "FLASH_ARTIFACTS_URL": s3.new_url()}
        own |= {"FLASH_SECRET_KEY": secrets.token_hex(32)}
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | s3.variables | own).returncode)
