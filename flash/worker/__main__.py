"""`python -m flash.worker FOLDER`: runs the attempt that FLASH_WORKER_TOKEN opens on the plane at FLASH_API_URL."""

import os
import sys
from pathlib import Path

from flash.client.worker import WorkerClient
from flash.core.errors import FlashError
from flash.core.settings import load_settings
from flash.core.workspace import Workspace
from flash.worker.attempt import Attempt

# How long a worker holds on to its events while the plane is away.
PATIENCE_SECONDS = 600


def main() -> None:
    # Taken out of the environment, so that the trainer does not inherit it.
    token = os.environ.pop("FLASH_WORKER_TOKEN", None)
    try:
        settings = load_settings()
        if not token or not settings.api_url or len(sys.argv) != 2:
            raise FlashError("usage: FLASH_API_URL=... FLASH_WORKER_TOKEN=... python -m flash.worker FOLDER")
        client = WorkerClient(settings.api_url, token, PATIENCE_SECONDS)
        Attempt(client, Workspace(Path(sys.argv[1]).resolve()), settings.stall_seconds).run()
    except FlashError as error:
        sys.exit(f"flash worker: {error}")


if __name__ == "__main__":
    main()
