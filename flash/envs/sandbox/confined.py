"""The sandbox's process: it gives up its rights, and then runs `main.py`.

    confined.py PARENT READY RULESET FILTER ADDRESS_BYTES FILE_BYTES [PACKAGE_FOLDER ...]

It is started for each program, so it imports little, and nothing of Flash.
"""

import _signal  # type: ignore[import-not-found]
import builtins
import ctypes
import os
import resource
import site
import sys

PROGRAM = "main.py"
MAX_OPEN_FILES = 64

# The numbers are linux/prctl.h's, linux/seccomp.h's and linux/capability.h's.
_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION = 0x20080522
_LANDLOCK_RESTRICT_SELF = 446
_INSTRUCTION_BYTES = 8


class _Filter(ctypes.Structure):
    """Linux's `sock_fprog`."""

    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def confine(parent: int, ruleset: int, instructions: bytes, address_bytes: int, file_bytes: int) -> None:
    """Restricts this process for good, or raises."""
    libc = ctypes.CDLL(None, use_errno=True)

    def call(name: str, *arguments: int) -> None:
        padded = [*arguments, 0, 0, 0, 0][:5]  # prctl refuses leftovers in the arguments that it does not use.
        if libc[name](*map(ctypes.c_ulong, padded)):
            raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")

    limits = {
        resource.RLIMIT_AS: address_bytes,
        resource.RLIMIT_FSIZE: file_bytes,
        resource.RLIMIT_NOFILE: MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    no_capabilities = (ctypes.c_uint32 * 6)()
    program = _Filter(len(instructions) // _INSTRUCTION_BYTES, instructions)

    # Root could otherwise raise its limits again.
    call("capset", ctypes.addressof(header), ctypes.addressof(no_capabilities))
    call("prctl", _PR_SET_PDEATHSIG, _signal.SIGKILL)
    if os.getppid() != parent:
        raise SystemExit("its parent has ended")
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1)
    call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset)
    os.close(ruleset)
    call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))


def flush_and_exit(*_: object) -> None:
    """Keeps what a program printed before its time ran out."""
    try:
        sys.stdout.flush()
    finally:
        os._exit(1)


def run_program(package_folders: list[str]) -> None:
    """As `python main.py` would, but with no start of a second interpreter."""
    sys.argv = [PROGRAM]
    folder = os.environ["HOME"]
    sys.path = [folder, *sys.path, *package_folders]
    site.setquit()
    site.sethelper()
    main = type(sys)("__main__")
    vars(main).update(__file__=f"{folder}/{PROGRAM}", __builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = main
    try:
        with open(PROGRAM, "rb") as file:  # noqa: PTH123 - pathlib takes long to import.
            source = file.read()
        exec(compile(source, PROGRAM, "exec"), vars(main))
    except Exception as error:
        own_frame = error.__traceback__
        error.__traceback__ = own_frame and own_frame.tb_next
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


if __name__ == "__main__":
    parent, ready, ruleset, instructions, address_bytes, file_bytes, *package_folders = sys.argv[1:]
    confine(int(parent), int(ruleset), bytes.fromhex(instructions), int(address_bytes), int(file_bytes))
    _signal.signal(_signal.SIGXCPU, flush_and_exit)
    os.write(int(ready), b"1")
    os.close(int(ready))
    run_program(package_folders)
