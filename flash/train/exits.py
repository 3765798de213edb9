"""Names the way in which a trainer's process ended."""

import re
import signal
import traceback

from flash.common.model_api.client import ApiRejectedError
from flash.core.errors import NO_SPACE_ERRNOS, CapError, FlashError, ScoringError, first_line
from flash.core.events import Ended
from flash.core.states import Reason

# NCCL, vLLM's allocator and torch's for the host raise plain RuntimeErrors.
_NO_MEMORY = re.compile(r"(cuda|nccl).*out of memory|can't allocate memory", re.IGNORECASE | re.DOTALL)
# safetensors and the hub's downloader are written in Rust, and raise no OSError.
_NO_ROOM = re.compile(r"(no space left on device|quota exceeded) \(os error", re.IGNORECASE)
_TO_FIT = "use a smaller model or lower train.max_context_tokens"


class SaveError(Exception):
    """Says which checkpoint was being written when the disk filled."""


def ending_of_error(error: Exception, who: str = "the trainer", advice: str = _TO_FIT) -> Ended:
    """`advice` is for running out of memory (OOM)."""
    if is_full_disk(error):
        return ending_of_full_disk(str(error) if isinstance(error, SaveError) else f"{who} ran")
    if isinstance(error, CapError):
        return Ended(reason=Reason.COST_CAP, message=str(error))
    if isinstance(error, ApiRejectedError) and error.status == 401:  # A resumed run would send the same key.
        return Ended(reason=Reason.BAD_INPUT, message=str(error))
    if isinstance(error, FlashError):
        reason = Reason.SCORING_FAILED if isinstance(error, ScoringError) else Reason.BAD_INPUT
        return Ended(reason=reason, message=str(error))
    traceback.print_exception(error)
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or _NO_MEMORY.search(str(error)):
        return Ended(reason=Reason.OUT_OF_MEMORY, message=f"{who} ran out of memory; {advice}")
    return Ended(reason=Reason.TRAINER_CRASHED, message=f"{type(error).__name__}: {first_line(error)}")


def is_full_disk(error: BaseException | None) -> bool:
    """Also where that has been put into other words since, as when a model cannot be downloaded."""
    if error is None:
        return False
    if isinstance(error, OSError) and error.errno in NO_SPACE_ERRNOS:
        return True
    if not isinstance(error, FlashError) and _NO_ROOM.search(str(error)):
        return True
    return is_full_disk(error.__cause__ or error.__context__)


def ending_of_full_disk(during: str) -> Ended:
    """`during` says what was being done."""
    return Ended(reason=Reason.DISK_FULL, message=f"the machine's disk ran out of space while {during}")


def ending_of_exit(status: int, who: str = "the trainer") -> Ended:
    """For a process that reported nothing."""
    if status >= 0:
        return Ended(reason=Reason.TRAINER_CRASHED, message=f"{who} exited with status {status}")
    hint = ", as the system does when memory runs out" if -status == signal.SIGKILL else ""
    return Ended(reason=Reason.TRAINER_KILLED, message=f"{who} was ended by signal {-status}{hint}")
