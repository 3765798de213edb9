"""Holds the values that a file stores once and repeats to the limit on its unpacked size."""

import numpy

from flash.data.readers.data_file import DataFile
from flash.data.readers.limits import SHORT_VALUE_BYTES, SHORT_VALUE_DISCOUNT, SWOLLEN, is_swollen


class Repetition:
    """A running count, which refuses the file as soon as it is over the limit."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._packed = file.path.stat().st_size
        self._counted = 0.0

    def add(self, lengths: numpy.ndarray) -> None:
        """In bytes, one for each time that a value is used."""
        self._counted += numpy.where(lengths > SHORT_VALUE_BYTES, lengths, lengths / SHORT_VALUE_DISCOUNT).sum()
        self.require_room(self._counted)

    def require_room(self, counted: float) -> None:
        """For so many bytes, of which the short values' are discounted already."""
        if is_swollen(self._packed, int(counted)):
            advice = "shorten what its rows repeat, or give a shared system prompt as environment.system"
            raise self._file.error(f"with its repeated values written out, {SWOLLEN}; {advice}")
