"""Faults at random moments, on two replicas with PostgreSQL and S3. FLASH_TEST_CHAOS_SEEDS=N plays N seeds."""

import gzip
import json
import os
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import pytest

from flash.core.ids import file_digest
from flash.core.wire import Run
from tests.providers.processes import is_alive
from tests.support.harness.command import wait_until
from tests.support.harness.control_plane import tar_gz
from tests.support.harness.fleet import Fleet

# It scores only as many answers as the file `allowed` has bytes. So a run cannot finish before every fault has struck.
ENVIRONMENT = b"""
import pathlib, threading, time

class Rationed:
    dataset = [{"input": f"item {number}", "output": "ok"} for number in range(20)]
    lock = threading.Lock()

    def __init__(self, folder):
        self.allowed, self.used = pathlib.Path(folder, "allowed"), pathlib.Path(folder, "used")

    def score_response(self, example, text):
        with self.lock, self.used.open("ab") as used:
            while self.used.stat().st_size >= self.allowed.stat().st_size:
                time.sleep(0.02)
            used.write(b".")
        return sum(map(ord, text)) % 5

def load_environment(folder, broken):
    assert not broken, "this environment is broken"
    return Rationed(folder)
"""
MODEL = "/models/tiny"
STEPS = 40
SAVE_EVERY = 2
EPISODES_A_STEP = 8
ALL = 10**4
# A checkpoint of this rank takes 1.5 MB: more than the room that is left for it, with all that other runs may free.
RANK = 128
ROOM = (400_000, 900_000)


class Job:
    """One run, as its user sees it."""

    def __init__(self, fleet, inputs, name, rank=RANK, steps_allowed=0, broken=False):
        self.fleet = fleet
        self.name = name
        self._folder = fleet.folder / name
        self._folder.mkdir()
        (self._folder / "used").touch()
        (self._folder / "allowed").touch()
        self.allow(steps_allowed)
        train = {"prompts_per_step": 2, "group_size": 4, "max_completion_tokens": 4, "epochs": STEPS // 8}
        train |= {"learning_rate": 0.003, "eval_examples": 4, "save_every": SAVE_EVERY, "lora_rank": rank}
        environment = {"id": "/code/environment.py", "timeout_seconds": 600}
        environment["params"] = {"folder": str(self._folder), "broken": broken}
        spec = {"model": MODEL, "algorithm": "grpo", "environment": environment, "train": train}
        self._body = inputs | {"spec": spec | {"gpu": {"provider": "pool"}}}

    def submit(self):
        """Three times at once, with one key."""
        options = {"json": self._body, "headers": {"Idempotency-Key": self.name}}
        with ThreadPoolExecutor() as threads:
            ids = set(threads.map(lambda _: self.fleet.user.call("POST", "/runs", **options)["id"], range(3)))
        assert len(ids) == 1
        self.id = ids.pop()
        return self.id

    def get(self, part=""):
        return self.fleet.get(f"/runs/{self.id}{part}")

    @property
    def used(self):
        return (self._folder / "used").stat().st_size

    def allow(self, steps):
        """From now on. Returns the count of scored answers at which that is used up."""
        allowed = self.used + steps * EPISODES_A_STEP
        os.truncate(self._folder / "allowed", allowed)
        return allowed

    def advance(self, steps, early=0):
        """Returns when they are played, but for the last `early` of them."""
        wanted = self.allow(steps) - early * EPISODES_A_STEP
        self.wait(lambda: self.used >= wanted)

    def wait(self, condition):
        try:
            return wait_until(condition, 240)
        except AssertionError:
            pytest.fail(f"{self.name} is stuck: {self.get()}\n{self.get('/logs')['logs'][-3000:]}")

    def settled(self):
        self.wait(lambda: Run(**self.get()).is_settled)
        return self.get()

    def checked_result(self):
        """What must not depend on faults. Each file of each checkpoint is downloaded, and checked on the way."""
        run = self.settled()
        checkpoints = self.get("/checkpoints")
        played = Counter()
        manifests = {f"step-{one['step']}": one["files"] for one in checkpoints} | {"verdict": run["verdict_files"]}
        for place, files in manifests.items():
            for name, digest in files.items():
                file = self._folder / place / name
                self.fleet.user.download(digest, file)
                assert file_digest(file) == digest
        for one in checkpoints:
            folder = self._folder / f"step-{one['step']}"
            assert json.loads((folder / "state.json").read_text())["step"] == one["step"]
            episodes = gzip.decompress((folder / "episodes.jsonl.gz").read_bytes())
            played.update(json.loads(line)["step"] for line in episodes.splitlines())
        assert played == dict.fromkeys(range(1, checkpoints[-1]["step"] + 1 if checkpoints else 1), EPISODES_A_STEP)
        metrics = [(one["step"], one["loss"], one["reward"]) for one in self.get("/metrics")]
        assert [step for step, _, _ in metrics] == list(range(1, run["step"] + 1))
        adapters = {one["step"]: one["files"]["adapter_model.safetensors"] for one in checkpoints}
        # Each run's environment has another folder as its parameter, and so another digest.
        return metrics, adapters, run["verdict"] and run["verdict"] | {"digest": None}


class Faults:
    """Each returns without waiting for the recovery, so that the next may strike in the middle of it."""

    def __init__(self, fleet, postgres, job, random):
        self._fleet = fleet
        self._postgres = postgres
        self._job = job
        self._random = random

    def kill_leader(self):
        self._kill_replica(self._job.wait(self._fleet.leader))

    def kill_follower(self):
        leader = self._job.wait(self._fleet.leader)
        self._kill_replica(next(one for one in self._fleet.replicas if one is not leader))

    def kill_worker(self):
        self._kill("flash.worker")

    def kill_trainer(self):
        self._kill("flash.train")

    def crash_database(self):
        if is_training := self._random.random() < 0.7:
            self._find_a_moment()
        self._postgres.crash()
        try:
            if is_training:
                self._job.advance(3)  # Training and saving go on with no server to hear of them.
            time.sleep(self._random.uniform(0.5, 2))
        finally:
            self._postgres.start()

    def fill_disk(self):
        fleet = self._fleet
        job = self._job
        job.advance(1)
        (workspace,) = fleet.workspaces(job.id)
        job.wait(lambda: not list(workspace.glob("step-*")))  # Their upload would make room.
        (trainer,) = fleet.processes(job.id, "flash.train")
        filler = fleet.disk / "filler"
        if fleet.has_small_disk:
            filler.write_bytes(bytes(shutil.disk_usage(fleet.disk).free - self._random.randint(*ROOM)))
        else:  # With no user namespaces, the kernel's full device takes the place of one file of each later save.
            for step in range(SAVE_EVERY, STEPS + 1, SAVE_EVERY):
                with suppress(OSError):  # One may be under way.
                    (workspace / f"step-{step}").mkdir()
                    (workspace / f"step-{step}" / "state.json").symlink_to("/dev/full")
        job.allow(3 * SAVE_EVERY)
        job.wait(lambda: not is_alive(trainer))
        job.allow(0)
        filler.unlink(missing_ok=True)

    def _find_a_moment(self):
        self._job.advance(5, early=self._random.uniform(1, 4))
        time.sleep(self._random.uniform(0, 0.1))

    def _kill(self, module):
        self._find_a_moment()
        doomed = set(self._fleet.processes(self._job.id)) - set(self._fleet.processes(self._job.id, "flash.worker"))
        (victim,) = self._fleet.processes(self._job.id, module)
        victim.kill()
        self._job.wait(lambda: not any(map(is_alive, doomed)))

    def _kill_replica(self, replica):
        replica.wait()
        if self._random.random() < 0.5:
            self._find_a_moment()
        replica.kill()
        time.sleep(self._random.uniform(0, 1))
        replica.start()


def upload(fleet, model):
    package = fleet.folder / "package.tar.gz"
    package.write_bytes(tar_gz({"code/environment.py": ENVIRONMENT}))
    digests = {file: file_digest(file) for file in [package, *model.iterdir()]}
    for file, digest in digests.items():
        fleet.user.upload(file, digest)
    return {"package": digests.pop(package), "folders": {MODEL: {file.name: one for file, one in digests.items()}}}


def cancel_while_it_trains(job, random):
    job.submit()
    job.advance(random.randint(2, 6))
    job.fleet.user.call("POST", f"/runs/{job.id}/cancel")
    # A cancelled trainer finishes its step, but this one must not get through the whole run before it hears.
    while not Run(**job.get()).is_settled:
        job.allow(1)
        time.sleep(1)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLASH_TEST_CHAOS_SEEDS", "1"))))
@pytest.mark.slow
def test_every_run_ends_as_it_should_whatever_is_killed(servers, tiny_model, tmp_path, seed):
    random = Random(seed)
    with ThreadPoolExecutor() as users, Fleet(tmp_path, servers.variables(tmp_path), seed) as fleet:
        fleet.start()
        inputs = upload(fleet, tiny_model)
        calm = Job(fleet, inputs, "calm", steps_allowed=ALL)
        struck = Job(fleet, inputs, "struck", steps_allowed=3)
        cancelled = Job(fleet, inputs, "cancelled", rank=2)
        broken = Job(fleet, inputs, "broken", broken=True)
        calm.submit()
        struck.submit()
        expected = calm.checked_result()
        assert len(calm.get()["attempts"]) == 1 and len(set(expected[1].values())) == STEPS // SAVE_EVERY
        struck.wait(lambda: struck.get("/checkpoints"))  # So that every later attempt resumes from one.

        fleet.balancer.loss = 0.05
        faults = Faults(fleet, servers.postgres, struck, random)
        others = []
        plan = [faults.kill_leader, faults.kill_follower, faults.kill_worker, faults.kill_trainer]
        plan += [faults.crash_database, faults.fill_disk]
        random.shuffle(plan)
        arriving = [(cancel_while_it_trains, cancelled, Random(seed)), (Job.submit, broken)]
        arrivals = {user: random.randrange(len(plan)) for user in arriving}
        for number, fault in enumerate(plan):
            others += [users.submit(*user) for user, at in arrivals.items() if at == number]
            fault()
        struck.allow(ALL)
        for other in others:
            other.result()

        assert struck.checked_result() == expected
        endings = [(one["reason"], one["message"]) for one in struck.get()["attempts"]]
        # A leader may also die between recording a machine and ordering it.
        reasons = Counter(reason for reason, _ in endings if reason != "launch_failed")
        assert reasons == dict.fromkeys(["worker_lost", "trainer_killed", "disk_full", "completed"], 1), endings
        assert "ran out of space while the checkpoint of step" in dict(endings)["disk_full"]
        cancelled.checked_result()
        assert "this environment is broken" in broken.settled()["message"]
        jobs = {calm: "completed", struck: "completed", cancelled: "cancelled", broken: "bad_input"}
        assert {run["id"]: run["reason"] for run in fleet.get("/runs")} == {job.id: why for job, why in jobs.items()}
        assert all(job.id == job.submit() for job in jobs)

        wait_until(lambda: not fleet.get("/usage")["open_machines"])
        assert (fleet.get("/pool/members")[0]["machines"], fleet.workspaces(), fleet.processes()) == ([], [], [])
        logs = "".join(replica.output for replica in fleet.replicas)
        assert logs.count("this replica runs the reconciler") > 1 and "the database failed" in logs
        assert fleet.balancer.lost and '"status": 500' not in logs
        figures = {"faults": [fault.__name__ for fault in plan], "small disk": fleet.has_small_disk}
        figures |= {"resumed from": [one["from_step"] for one in struck.get()["attempts"]]}
        print(f"\nseed {seed}:", figures | {"answers lost": fleet.balancer.lost})
