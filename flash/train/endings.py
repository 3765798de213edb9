"""Names the way in which a trainer's process ended."""

import re
import signal
import traceback

from flash.core.errors import FlashError, ScoringError, first_line
from flash.core.events import Ended
from flash.core.states import Reason

# NCCL, vLLM's allocator and torch's for the host raise plain RuntimeErrors.
_NO_MEMORY = re.compile(r"(cuda|nccl).*out of memory|can't allocate memory", re.IGNORECASE | re.DOTALL)


def ending_of_error(error: Exception, who: str = "the trainer") -> Ended:
    if isinstance(error, FlashError):
        reason = Reason.SCORING_FAILED if isinstance(error, ScoringError) else Reason.BAD_INPUT
        return Ended(reason=reason, message=str(error))
    traceback.print_exception(error)
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or _NO_MEMORY.search(str(error)):
        advice = "use a smaller model or lower train.max_context_tokens"
        return Ended(reason=Reason.OUT_OF_MEMORY, message=f"{who} ran out of memory; {advice}")
    return Ended(reason=Reason.TRAINER_CRASHED, message=f"{type(error).__name__}: {first_line(error)}")


def ending_of_exit(status: int, who: str = "the trainer") -> Ended:
    """For a process that reported nothing."""
    if status >= 0:
        return Ended(reason=Reason.TRAINER_CRASHED, message=f"{who} exited with status {status}")
    hint = ", as the system does when memory runs out" if -status == signal.SIGKILL else ""
    return Ended(reason=Reason.TRAINER_KILLED, message=f"{who} was ended by signal {-status}{hint}")
