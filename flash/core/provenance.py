"""What a checkpoint's training, or that of a run which it started from, means for a verdict on it."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

PROVENANCE_FILE = "provenance.json"


class Provenance(BaseModel):
    """A checkpoint has the file only where there is something to say."""

    model_config = ConfigDict(frozen=True)

    outside_start: bool = False
    """It goes back to an adapter that was trained elsewhere."""
    judges: tuple[str, ...] = ()
    """The models whose grades were its rewards. Another URL or rubric does not make another judge of one."""


NO_PROVENANCE = Provenance()


def read_provenance(checkpoint: Path) -> Provenance:
    """Of the checkpoint in that folder, if there is one."""
    file = checkpoint / PROVENANCE_FILE
    return Provenance.model_validate_json(file.read_bytes()) if file.exists() else NO_PROVENANCE
