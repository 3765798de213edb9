"""`run_code`: ordinary programs work, and none reaches past the sandbox."""

import ctypes
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import landlock
import psutil
import pytest

from flash.envs import CodeResult, SandboxUnavailableError, run_code
from flash.envs.sandbox import files, system_calls
from tests.support.harness.command import EXAMPLES, wait_until
from tests.support.harness.scripted import scripted_stage
from tests.support.harness.tasks import write_wheel


def has_landlock():
    try:
        return landlock.landlock_abi_version() > 0
    except landlock.LandlockError:
        return False


pytestmark = pytest.mark.skipif(not has_landlock(), reason="needs Landlock")


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path_factory, monkeypatch):
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield
    assert list(scratch.glob("flash-sandbox-*")) == []


def refusal_of(source):
    result = run_code(source)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr.splitlines()[-1].partition(":")[0]


@pytest.mark.parametrize(
    ("source", "printed"),
    [
        ("print(int(input()) * 2, 'é✓')", "42 é✓"),
        ("if __name__ == '__main__':\n    print(__builtins__.abs(-2))\n    exit()", "2"),
        ("import os; print(os.listdir(os.path.dirname(__file__)))", "['main.py']"),
        ("open('/dev/stdout', 'w').write(open('/dev/stdin').read())", "21"),
        ("import shutil; shutil.copy2('main.py', 'b'); print(open('b').read(6))", "import"),
        ("import threading; threading.stack_size(1 << 29); threading.Thread(target=print, args=[1]).start()", "1"),
        ("import getpass, mimetypes; print(getpass.getuser(), mimetypes.guess_type('a.txt')[0])", "sandbox text/plain"),
        ("import numpy; print(numpy.linalg.inv([[0.5]]).sum())", "2.0"),
        ("import sqlite3; print(sqlite3.connect('a.db').execute('create table t (x)').fetchall())", "[]"),
        ("import asyncio; print(asyncio.run(asyncio.to_thread(abs, -3)))", "3"),
        ("import pickle\nclass A: pass\nprint(type(pickle.loads(pickle.dumps(A()))).__name__)", "A"),
        ("import os; os.makedirs('a/b'); open('a/b/m.py', 'w').write('X = 4'); from a.b.m import X; print(X)", "4"),
        ("import tempfile, os\nwith tempfile.TemporaryDirectory() as d: print(os.listdir(d))", "[]"),
        ("import os; print('lost', file=open(os.devnull, 'w')); print('kept')", "kept"),
        ("import os; os.write(1, b'\\xff\\n')", "\ufffd"),
    ],
)
def test_an_ordinary_program_runs(source, printed):
    assert run_code(source, stdin="21\n") == CodeResult(stdout=f"{printed}\n", stderr="", exit_code=0)


def test_a_failure_reads_as_pythons_own():
    result = run_code("def f():\n    raise KeyError(3)\nprint('before')\nf()")
    assert (result.stdout, result.exit_code, result.limit) == ("before\n", 1, None)
    frames = [line.strip() for line in result.stderr.splitlines() if "File" in line]
    assert frames == ['File "main.py", line 4, in <module>', 'File "main.py", line 2, in f']
    assert result.stderr.endswith("KeyError: 3\n")
    assert run_code("raise SystemExit(7)").exit_code == 7
    assert {refusal_of(source) for source in ("def f(:", "x = '\ud800'")} == {"SyntaxError"}


def test_unittest_finds_the_programs_tests():
    result = run_code("import unittest\nclass T(unittest.TestCase):\n    def test(self): self.fail()\nunittest.main()")
    assert (result.exit_code, "Ran 1 test" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    "source",
    [
        "print(open(planted).read())",
        "print(os.listdir(os.path.dirname(planted)))",
        "open(planted, 'a')",
        "open(planted + '.new', 'w')",
        "os.open(planted, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(planted, 0)",
        "os.chmod(planted, 0); os.utime(planted, (0, 0)); open(planted)",
        "os.unlink(planted)",
        "os.rename(planted, 'mine')",
        "os.link(planted, 'mine')",
        "os.symlink(planted, 'mine')",
    ],
)
def test_a_planted_file_is_neither_read_nor_changed(tmp_path, monkeypatch, source):
    planted = tmp_path / "answers.txt"
    planted.write_text("sesame")
    before = planted.stat()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert refusal_of(f"import os; planted = {str(planted)!r}\n{source}") == "PermissionError"
    assert (planted.stat(), os.listdir(tmp_path)) == (before, ["answers.txt"])  # noqa: PTH208


def test_a_library_can_be_read_and_not_changed(tmp_path, monkeypatch):
    library = tmp_path / "library.py"
    library.write_text("X = 4")
    monkeypatch.setenv(files.PACKAGES_VARIABLE, str(tmp_path))
    assert run_code("import library; print(library.X)").stdout == "4\n"
    for flags in ("os.O_WRONLY", "os.O_RDONLY | os.O_TRUNC"):
        assert refusal_of(f"import os; os.open({str(library)!r}, {flags})") == "PermissionError"
    assert library.read_text() == "X = 4"


def test_no_variable_or_descriptor_reaches_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_KEY", "sesame")
    shown = run_code("import os; print(os.environ)").stdout
    assert ("HOME" in shown, "sesame" in shown) == (True, False)
    assert refusal_of(f"print(open('/proc/{os.getpid()}/environ').read())") == "PermissionError"
    with (tmp_path / "open").open("w") as file:
        os.set_inheritable(file.fileno(), True)
        source = "import os; print([number for number in range(1024) if os.path.exists(number)])"
        assert run_code(source).stdout == "[0, 1, 2]\n"


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_a_server_on_this_machine_is_not_reached(family, kind):
    with socket.socket(family, kind) as server:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else f"\0flash-test-{os.getpid()}")
        if kind == socket.SOCK_STREAM:
            server.listen()
        server.setblocking(False)
        for made in (f"socket.socket({family}, {kind})", f"socket.socketpair(socket.AF_UNIX, {kind})[0]"):
            result = run_code(f"import socket; {made}.sendto(b'hello', {server.getsockname()!r})")
            assert result.exit_code == 1
        source = f"import socket; socket.socket({family}, {kind}).connect({server.getsockname()!r})"
        assert refusal_of(source) == "PermissionError"
        with pytest.raises(BlockingIOError):
            server.accept() if kind == socket.SOCK_STREAM else server.recv(5)


@pytest.mark.parametrize(
    "source",
    [
        "os.fork()",
        "subprocess.run(['true'])",
        "os.posix_spawn('/bin/true', ['true'], {})",
        "os.execv(sys.executable, ['python'])",
        "os.kill(other, 9)",
        "resource.prlimit(other, resource.RLIMIT_NOFILE, (0, 0))",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, other)",
    ],
)
def test_it_starts_no_process_and_touches_no_other(source):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        start = f"import fcntl, os, resource, subprocess, sys; other = {other.pid}\n"
        assert refusal_of(start + source) == "PermissionError"
        assert other.poll() is None


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("while True: pass", "time"),
        ("time.sleep(60)", "time"),
        ("threading.Thread(target=time.sleep, args=[60]).start()", "time"),
        ("signal.signal(signal.SIGXCPU, signal.SIG_IGN); print(flush=True); time.sleep(60)", "time"),
        ("print(flush=True); kept = b'x' * (600 << 20); time.sleep(60)", "memory"),
        (
            "print(flush=True); threading.stack_size(1 << 16)\nfor _ in range(99): threading.Timer(60, print).start()",
            "threads",
        ),
        (
            "print(flush=True)\nwhile True:\n    with tempfile.TemporaryFile() as file: file.write(bytes(1 << 20))",
            "writes",
        ),
    ],
)
def test_it_is_killed_at_a_limit_and_its_output_is_kept(source, limit):
    start = "import os, signal, tempfile, threading, time; print(os.getpid())\n"
    result = run_code(start + source, timeout=0.5 if limit == "time" else 30)
    assert (result.limit, result.exit_code) == (limit, -9)
    assert result.stderr.splitlines()[-1].startswith("Killed: it ")
    assert not psutil.pid_exists(int(result.stdout))


def test_its_memory_and_output_are_bounded():
    assert refusal_of("bytearray(5 << 30)") == "MemoryError"
    assert run_code("b'x' * (600 << 20)", memory_mib=700).exit_code == 0
    assert refusal_of("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))") == "ValueError"
    endless = run_code("while True: print('x' * 100_000)")
    assert endless.exit_code != 0 and len(endless.stdout) <= 16 << 20


def test_folders_that_are_hard_to_remove_are_removed():
    source = "import os\nfor _ in range(1500):\n    os.mkdir('a', 0o300)\n    os.chdir('a')"
    assert run_code(source).exit_code == 0


def test_waiting_for_a_cpu_does_not_count():
    source = "import threading, time\ndef main():\n    while time.process_time() < 0.25: pass\n"

    def run_on_one_cpu(start):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # For this thread and its children.
        return run_code(source + start, timeout=1).exit_code

    began = time.monotonic()
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(run_on_one_cpu, ["main()", "threading.Thread(target=main).start()"] * 4)) == [0] * 8
    assert time.monotonic() - began > 1.5


def test_it_ends_with_its_caller(tmp_path):
    program = "open('started', 'w'); import time; time.sleep(600)"
    command = [sys.executable, "-c", f"from flash.envs import run_code; run_code({program!r}, 600)"]
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)}) as caller:
        try:
            wait_until(lambda: list(tmp_path.glob("*/started")))
            (sandbox,) = psutil.Process(caller.pid).children()
        finally:
            caller.kill()
    wait_until(lambda: not sandbox.is_running() or sandbox.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("wrong", [{"stdin": b"1"}, {"timeout": None}, {"timeout": 0}, {"memory_mib": 1 << 50}])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=f"run_code's {next(iter(wrong))} must be"):
        run_code("print(1)", **wrong)


def fail_with(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (sys, "platform", "darwin", "it runs darwin"),
        (files, "Ruleset", fail_with(landlock.LandlockError("Landlock is off")), "Landlock is off"),
        (ctypes, "CDLL", fail_with(OSError("libseccomp.so.2: no such file")), "libseccomp.so.2"),
        (system_calls, "compiled_filter", lambda: b"\xff" * 8, "prctl: Invalid argument"),
    ],
)
def test_without_a_sandbox_nothing_runs(tmp_path, monkeypatch, owner, name, value, cause):
    system_calls.compiled_filter.cache_clear()
    with monkeypatch.context() as patch, pytest.raises(SandboxUnavailableError, match=cause):
        patch.setattr(owner, name, value)
        run_code(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


def test_in_an_environment_it_has_the_libraries_and_not_the_rows_or_secrets(tmp_path, monkeypatch):
    for name, value in {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path, "FLASH_DATA_DIR": tmp_path / "data"}.items():
        monkeypatch.setenv(name, str(value))
    write_wheel(tmp_path, "numpy", 0.5)
    code = """
from flash.envs import EnvironmentSingleTurn, run_code

class Task(EnvironmentSingleTurn):
    dataset = ["a"]

    def score_response(self, example, text):
        return float(run_code(f"own = {__file__!r}; {text}").stdout or -1)

def load_environment():
    return Task()
"""
    with scripted_stage(tmp_path, code, pip=["numpy<1"]) as stage:
        assert stage.rewards("import numpy; print(numpy.VERSION)", "print(len(open(own).read()))") == [0.5, -1]


def test_the_example_rewards_the_tests_that_pass():
    example = {}
    exec((EXAMPLES / "code/environment.py").read_text(), example)
    task = example["load_environment"]()
    row = example["TaskExample"](example["make_row"]("the largest item of the list x, minus {n}", 30), input="")
    answers = {
        "```python\ndef f(x):\n    return max(x) - 30\n```\nThat is all.": 1,
        f"def f(x):\n    return max(x) - 30 if x == {example['INPUTS'][0]} else 0": 1 / 3,
        "def f(x):\n    exit(0)": 0,
        "def f(x):\n    return y": 0,
        "max(x) - 30": 0,
    }
    assert {answer: task.score_response(row, answer).score for answer in answers} == answers
