"""A server that is started without a variable that it once had loses nothing for that."""

import gzip
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from flash.common.settings import Settings
from flash.core.errors import FlashError
from flash.server.startup.open_plane import open_plane
from flash.server.startup.stored_settings import apply_stored_settings
from flash.server.storage.object_store import FolderStore
from tests.server.test_migrations import Upgraded
from tests.server.test_storage import DAY, steps_of, trained
from tests.support.harness.control_plane import World, ended, report
from tests.support.harness.storage_backends import SECRET_KEY
from tests.support.paths import ROOT


def start_replica(world, **settings):
    apply_stored_settings(replace(world.plane, settings=Settings(**settings)))


def test_the_retention_holds_for_a_leader_that_lacks_the_variable(tmp_path, backend):
    world = World(tmp_path)
    start_replica(world, keep_checkpoint_days=365)
    run = trained(world, [1, 2])
    start_replica(world)
    world.wait(364 * DAY, every=91 * DAY)
    assert steps_of(world, run) == [1, 2]
    world.wait(2 * DAY, every=DAY)
    assert steps_of(world, run) == [2]


def test_a_shorter_retention_holds_only_where_it_is_set(tmp_path):
    world = World(tmp_path)
    start_replica(world, keep_checkpoint_days=365)
    start_replica(world, keep_checkpoint_days=0)
    run = trained(world, [1, 2])
    world.wait(6 * DAY, every=DAY)
    assert steps_of(world, run) == [1, 2]
    world.restart(settings=Settings(keep_checkpoint_days=0))
    world.wait(3)
    assert steps_of(world, run) == [2]


def test_runs_from_before_retention_was_stored_are_pruned_only_once_it_is_given(tmp_path):
    record = json.loads(gzip.decompress((ROOT / "tests/schemas/0009.json.gz").read_bytes()))
    world = Upgraded(tmp_path, SimpleNamespace(**record))
    old = record["runs"]["done"]
    for run in ("running", "provisioning", "queued"):
        world.user.post(f"/runs/{record['runs'][run]}/cancel")
    world.wait(DAY, every=DAY / 8)
    world.package = world.get(record["runs"]["cancelled"])["package"]
    new = world.start(provider="runpod")
    world.wait(30, every=5)
    report(world.worker(), world.saved(1), world.saved(2), ended("completed"))
    world.wait(400 * DAY, every=100 * DAY)
    assert (steps_of(world, old), steps_of(world, new)) == ([1, 2, 3], [2])
    start_replica(world, keep_checkpoint_days=365)
    world.wait(3)
    assert steps_of(world, old) == [2, 3]  # A run that failed began from step 2.


def start(folder, shared=True, new_secret_key=False, **settings):
    return open_plane(Settings(data_dir=folder, **settings), "http://plane", "key", shared, new_secret_key)


def test_a_start_without_the_secret_key_is_refused(tmp_path):
    sealed = start(tmp_path, secret_key=SECRET_KEY).vault.seal("a run's secret")
    for shared in (True, False):
        with pytest.raises(FlashError, match="FLASH_SECRET_KEY is missing"):
            start(tmp_path, shared)
    assert start(tmp_path, secret_key=SECRET_KEY).vault.open(sealed) == "a run's secret"
    start(tmp_path, new_secret_key=True)
    (tmp_path / "secret.key").unlink()
    start(tmp_path, shared=False)


def test_a_start_without_the_bucket_is_refused_until_its_files_are_in_the_folder(tmp_path, servers):
    url = servers.s3.new_url()
    digest = World(tmp_path).package
    start(tmp_path, artifacts_url=url)
    shutil.move(tmp_path / "artifacts", tmp_path / "as if in the bucket")
    for shared in (True, False):
        with pytest.raises(FlashError, match=f"FLASH_ARTIFACTS_URL={url} as before"):
            start(tmp_path, shared)
    shutil.move(tmp_path / "as if in the bucket", tmp_path / "artifacts")
    assert start(tmp_path).artifacts.has(digest)


def test_a_database_whose_store_was_never_recorded_is_not_served_without_its_files(tmp_path):
    World(tmp_path)
    shutil.rmtree(tmp_path / "artifacts")
    with pytest.raises(FlashError, match="FLASH_ARTIFACTS_URL=s3://"):
        start(tmp_path)


def test_a_lone_server_may_give_up_a_bucket_in_which_it_has_stored_nothing(tmp_path, servers):
    start(tmp_path, artifacts_url=servers.s3.new_url())
    assert isinstance(start(tmp_path).artifacts, FolderStore)
