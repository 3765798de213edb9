"""Records what each earlier schema's own code stores and answers: `python tests/schemas/record.py 0004`.

It exports the last commit before the next migration, or HEAD if none is committed, and runs play.py against its plane.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parent


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=HERE.parents[1], check=True, capture_output=True).stdout


def record(schema):
    following = f"flash/server/migrations/versions/{int(schema) + 1:04}_*"
    added = git("log", "--format=%H", "--diff-filter=A", "--", following).decode().split()
    commit = f"{added[-1]}^" if added else "HEAD"
    with TemporaryDirectory() as export:
        subprocess.run(["tar", "-xC", export], input=git("archive", commit, "flash", "tests"), check=True)
        variables = {name: value for name, value in os.environ.items() if not name.startswith("FLASH_")}
        variables |= {"PYTHONPATH": export, "HF_HUB_OFFLINE": "1", "FLASH_DATA_DIR": export}
        subprocess.run([sys.executable, HERE / "play.py", schema, HERE], cwd=export, env=variables, check=True)


if __name__ == "__main__":
    for one in sys.argv[1:]:
        record(one)
