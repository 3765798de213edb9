"""The system calls that sandboxed code may make, as a seccomp filter. Every other one fails with EPERM."""

import ctypes
import errno
import functools
import os
import socket
import tempfile
import termios
from dataclasses import dataclass
from fcntl import F_DUPFD, F_GETFD, F_GETFL, F_SETFD, F_SETFL, F_SETLK

# The numbers are seccomp.h's, linux/sched.h's and linux/fcntl.h's.
_ALLOW = 0x7FFF0000
_FAIL_WITH = 0x00050000
_MASKED_EQUAL = 7
_CLONE_THREAD = 0x10000
_F_DUPFD_CLOEXEC = 1030
_WHOLE_INT = 0xFFFFFFFF

# Landlock decides on the paths.
_FILES = """
    access chdir close close_range dup dup2 dup3 faccessat faccessat2 fchdir fdatasync fstat fsync ftruncate getcwd
    getdents64 lseek lstat mkdir mkdirat newfstatat pipe pipe2 pread64 pwrite64 read readlink readlinkat readv rename
    renameat renameat2 rmdir stat statfs statx umask unlink unlinkat write writev
"""
# Landlock does not guard a file's mode, times or locks. shutil and SQLite need these to succeed, so they do nothing.
_IGNORED = "chmod fchmod fchmodat flock listxattr llistxattr utimensat"
_MEMORY = "brk madvise mmap mprotect mremap munmap"
_WAITING = """
    clock_nanosleep epoll_create1 epoll_ctl epoll_pwait epoll_wait futex nanosleep pause poll ppoll pselect6
    restart_syscall sched_yield select
"""
_SIGNALS = "alarm getitimer rt_sigaction rt_sigprocmask rt_sigreturn setitimer sigaltstack"
_THREADS = "exit exit_group rseq set_robust_list set_tid_address"
_FACTS = """
    clock_getres clock_gettime getegid geteuid getgid getpid getppid getrandom getrusage gettid gettimeofday
    getuid sched_getaffinity sysinfo time times uname
"""
# For the one kind of socket that it can make.
_SOCKET_PAIRS = "getpeername getsockname recvfrom sendto shutdown"


@dataclass(frozen=True)
class _Rule:
    """Allows a call whose argument at `index`, under `mask`, equals `value`."""

    call: str
    index: int
    value: int
    mask: int = _WHOLE_INT


def _opening(call: str, index: int) -> list[_Rule]:
    """Before Linux 6.2, Landlock lets a file that is opened for reading be truncated."""
    return [
        _Rule(call, index, 0, mask=os.O_TRUNC),
        _Rule(call, index, os.O_WRONLY, mask=os.O_ACCMODE),
        _Rule(call, index, os.O_RDWR, mask=os.O_ACCMODE),
    ]


_RULES = [
    *_opening("open", index=1),
    *_opening("openat", index=2),
    # Threads, and no processes: then the limits hold for all of it, and one signal ends it.
    _Rule("clone", 0, _CLONE_THREAD, mask=_CLONE_THREAD),
    # Its own limits, which it can only lower.
    _Rule("prlimit64", 0, 0),
    # asyncio needs a pair. One for datagrams could send to any other socket.
    _Rule("socketpair", 1, socket.SOCK_STREAM, mask=0xF),
    # Other commands could have signals sent to another process, or lock a library's file.
    *(_Rule("fcntl", 1, command) for command in (F_DUPFD, _F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL)),
    *(_Rule("ioctl", 1, request) for request in (termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.TCGETS)),
]


class _Comparison(ctypes.Structure):
    """libseccomp's `scmp_arg_cmp`."""

    _fields_ = (
        ("index", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


@functools.cache
def compiled_filter() -> bytes:
    """The filter as a BPF program for this machine. Raises OSError without libseccomp."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_FAIL_WITH | errno.EPERM))

    def check(status: int) -> None:
        if status < 0:
            raise OSError(-status, f"libseccomp: {os.strerror(-status)}")

    def add(call: str, action: int, *comparisons: _Comparison) -> None:
        number = library.seccomp_syscall_resolve_name(call.encode())
        if number < 0:
            return  # This architecture has no such call.
        array = (_Comparison * len(comparisons))(*comparisons)
        check(library.seccomp_rule_add_array(context, ctypes.c_uint32(action), number, len(array), array))

    try:
        for call in " ".join([_FILES, _MEMORY, _WAITING, _SIGNALS, _THREADS, _FACTS, _SOCKET_PAIRS]).split():
            add(call, _ALLOW)
        for rule in _RULES:
            add(rule.call, _ALLOW, _Comparison(rule.index, _MASKED_EQUAL, rule.mask, rule.value))
        for call in _IGNORED.split():
            add(call, _FAIL_WITH | 0)
        add("fcntl", _FAIL_WITH | 0, _Comparison(1, _MASKED_EQUAL, _WHOLE_INT, F_SETLK))
        # A filter cannot read its flags. On this error the C library uses `clone`.
        add("clone3", _FAIL_WITH | errno.ENOSYS)
        with tempfile.TemporaryFile() as program:
            check(library.seccomp_export_bpf(context, program.fileno()))
            program.seek(0)
            return program.read()
    finally:
        library.seccomp_release(context)
