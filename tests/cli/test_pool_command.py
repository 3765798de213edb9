"""`flash worker`, as a user runs it."""

import signal

import pytest

from tests.providers.processes import kill_workers, workers_under
from tests.support.fakes.nvidia_smi import RTX, write_answers, write_nvidia_smi
from tests.support.harness.command import Flash, wait_until, write_rows, write_spec

NOWHERE = "http://127.0.0.1:0"


@pytest.mark.slow
def test_a_run_on_a_joined_machine_outlives_restarts_and_moves_when_it_leaves(tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}", "output": "ok"} for number in range(4)])
    spec = write_spec(tmp_path, tiny_model, eval_examples=0)
    members = []

    def join(name):
        member = Flash(tmp_path / name, FLASH_API_KEY=plane["api_key"])
        options = ["--name", name, "--hourly-usd", 3.6, "--allow-no-isolation"]
        members.append(member.start("worker", "join", plane["url"], *options))
        assert "Joined" in members[-1].stderr.readline()
        return members[-1]

    with Flash(tmp_path / "plane") as flash:
        plane = flash.json("server", "start")
        try:
            first = join("first")
            run = flash.train(spec, "--background", gpu__provider="pool")["id"]
            assert "Started" in first.stderr.readline()
            (worker,) = wait_until(lambda: workers_under(tmp_path / "first")).values()
            worker.suspend()  # So that the run cannot finish before the test has had its way.

            first.kill()
            first.wait()
            first = join("first")
            flash("server", "stop")
            assert "Trying again" in first.stderr.readline()
            flash("server", "start")
            assert "works again" in first.stderr.readline()
            assert [(one["name"], one["state"]) for one in flash.json("worker", "list")] == [("first", "busy")]
            assert list(workers_under(tmp_path).values()) == [worker]

            first.send_signal(signal.SIGTERM)
            assert "Left the pool" in first.stderr.read() and first.wait() == 0
            assert not workers_under(tmp_path)
            second = join("second")
            done = flash.json("runs", "status", run, "-f")
            assert (done["state"], len(done["attempts"])) == ("done", 2) and done["cost_usd"] > 0
            assert "the pool member first left" in done["attempts"][0]["message"]
            assert (flash.export(run, tmp_path / "out") / "adapter_model.safetensors").stat().st_size
            assert "second" in flash("worker", "list").stdout

            second.send_signal(signal.SIGINT)
            assert second.wait() == 0 and flash.json("worker", "list") == []
        finally:
            for member in members:
                member.kill()
            kill_workers(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "key", "message"),
    [
        (["plane.example"], "key", "URL must be the server's address"),
        ([NOWHERE, "--name", "../x"], "key", "`../x` cannot be a name"),
        ([NOWHERE, "--hourly-usd", "nan"], "key", "--hourly-usd must be from 0"),
        ([NOWHERE], "", "set FLASH_API_KEY"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, key, message):
    member = Flash(tmp_path / "data", FLASH_API_KEY=key, FREESOLO_API_KEY="")
    assert message in member("worker", "join", *arguments, code=1).stderr
    assert not member.data_dir.exists()


def test_a_machine_whose_gpus_cannot_train_does_not_join(tmp_path):
    torch = tmp_path / "site" / "torch"
    torch.mkdir(parents=True)
    (torch / "__init__.py").write_text("__version__ = '2.11'\nclass cuda:\n    is_available = lambda: False")

    def refusal(path):
        member = Flash(tmp_path / "data", FLASH_API_KEY="key", FLASH_DEVICE="", PATH=path, CUDA_VISIBLE_DEVICES="0")
        member.variables["PYTHONPATH"] = f"{torch.parent}:{member.variables.get('PYTHONPATH', '')}"
        return member("worker", "join", NOWHERE, code=1).stderr

    assert "535.1 is too old for CUDA 13.0; install" in refusal(write_nvidia_smi(tmp_path, RTX, driver="535.1"))
    assert "torch 2.11 cannot use a GPU; install" in refusal(write_nvidia_smi(tmp_path, RTX))
    assert "mismatch; mend the NVIDIA driver" in refusal(write_answers(tmp_path, "NVML: mismatch", status=18))
