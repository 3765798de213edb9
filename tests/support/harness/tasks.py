"""Opens an environment the way a run does: packed, unpacked elsewhere, and loaded."""

import tempfile
import zipfile
from pathlib import Path

from flash.common.workspace import Workspace
from flash.envs.loading import open_task
from flash.envs.packaging.package import pack
from flash.spec.validation import parse_spec

# A task that a tiny model learns in a few steps, as rows and as an environment.py.
ROWS = [{"input": f"item {number}", "output": "ok"} for number in range(84)]
AGREE = f"""
class Agree:
    dataset = {ROWS}
    def score_response(self, example, text):
        return float(text == "ok")
def load_environment():
    return Agree()
"""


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


def write_wheel(folder, name, version):
    """A library that holds only its version."""
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", f"VERSION = {version!r}")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
