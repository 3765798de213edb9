"""Opens an environment the way a run does: packed, unpacked elsewhere, and loaded."""

import tempfile
from pathlib import Path

from flash.core.validate import parse_spec
from flash.core.workspace import Workspace
from flash.envs.loading import open_task
from flash.envs.package import pack


def make_spec(algorithm="sft", seed=42, train=None, **environment):
    environment = {key: str(value) if isinstance(value, Path) else value for key, value in environment.items()}
    tables = {"model": "m", "algorithm": algorithm, "seed": seed, "environment": environment, "train": train or {}}
    return parse_spec(tables)


def load_task(spec, scratch):
    workspace = Workspace(Path(tempfile.mkdtemp(dir=scratch)))
    pack(spec.environment, workspace.package)
    return open_task(spec, workspace)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root
