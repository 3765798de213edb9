"""Pushed environments, the archives that the server refuses, and runs that pin them."""

import gzip
import io
import tarfile
import tracemalloc

import pytest

from flash.core.errors import InputError
from flash.envs.packaging.package import unpack
from tests.support.harness.control_plane import SPEC, World, tar_gz

ENTRY = {"environment.py": b"raise SystemExit"}


@pytest.fixture
def world(tmp_path, backend):
    return World(tmp_path)


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """Shared by the tests in which it accepts nothing."""
    return World(tmp_path_factory.mktemp("plane"))


def header(name, **fields):
    info = tarfile.TarInfo(name)
    for key, value in fields.items():
        setattr(info, key, value)
    return info


def raw(*headers, then=b""):
    """Headers that promise what does not follow."""
    return gzip.compress(b"".join(one.tobuf(tarfile.GNU_FORMAT) for one in headers) + then, 1)


def submit(world, reference, package=None):
    body = {"spec": SPEC | {"environment": {"id": reference}}, "package": package and world.upload(tar_gz(package))}
    return world.user.post("/runs", json=body)


def test_the_same_files_are_one_version_however_they_were_packed(world):
    name = "deep/" * 30 + "é.txt"
    first = world.push(tar_gz(ENTRY | {name: b"1"}), project_id="p").json()
    dotted = {header(".", type=tarfile.DIRTYPE): b"", header(f"./{name}", mtime=5): b"1"}
    again = tar_gz(dotted | {"./environment.py": ENTRY["environment.py"]}, format=tarfile.GNU_FORMAT, compresslevel=1)
    second = world.push(tar_gz(ENTRY)).json()
    assert world.user.get("/envs/sums").json() == second
    assert world.push(again).json()["pinned"] == first["pinned"] == f"sums@{first['digest']}"
    listed = [(one["digest"], one["project"]) for one in world.user.get("/envs").json()]
    assert listed == [(first["digest"], "p"), (second["digest"], None)]
    for reference, count in (("sums", 2), ("org/project/sums", 2), (f"sums@{second['digest'][:6]}", 1)):
        with tarfile.open(fileobj=io.BytesIO(world.user.get(f"/envs/{reference}/package").content)) as tar:
            assert len(tar.getnames()) == count


def test_ids_that_name_nothing_or_too_much(world):
    # These two digests begin alike.
    digests = [world.push(tar_gz({"environment.py": text})).json()["digest"] for text in (b"57", b"220")]
    assert "fits 2 versions" in world.user.get(f"/envs/sums@{digests[0][:4]}").json()["detail"]
    assert "did you mean `sums`" in world.user.get("/envs/summs").json()["detail"]
    assert "has no version 0000" in world.user.get("/envs/sums@0000/package").json()["detail"]
    for name in ("", "../a", "a b", "a@b", "a.py", "a" * 65):
        assert "cannot be an environment's name" in world.push(tar_gz(ENTRY), name).json()["detail"]
    assert "not base64" in world.user.post("/envs", json={"name": "a", "package_b64": "é!"}).json()["detail"]
    assert "body.package_b64: Field required" in world.user.post("/envs", json={"name": "a"}).json()["detail"]
    assert "Invalid JSON" in world.user.post("/envs", content=b"\xff").json()["detail"]


def test_an_id_with_a_project_never_gives_or_deletes_another_projects_code(world):
    ours = world.push(tar_gz({"environment.py": b"ours"}), project_id="ours").json()
    assert world.user.get("/envs/acme/ours/sums").json() == ours
    theirs = world.push(tar_gz({"environment.py": b"theirs"}), project_id="theirs").json()
    for refused in (submit(world, "acme/ours/sums"), world.user.delete("/envs/acme/ours/sums")):
        assert refused.status_code == 422
        assert f"`sums@{ours['digest'][:12]}` in ours" in refused.text
    assert world.user.get(f"/envs/acme/ours/{ours['pinned']}").json() == ours
    assert world.user.delete("/envs/acme/ours/sums", headers={"X-Freesolo-Project-Id": "ours"}).json() == [ours]
    assert submit(world, "acme/ours/sums").status_code == 422
    assert world.user.get("/envs/acme/theirs/sums").json() == theirs


def test_delete_takes_a_version_a_projects_versions_or_all(world):
    pinned = [world.push(tar_gz({"environment.py": b"%d" % n}), project_id=f"p{n}").json()["pinned"] for n in range(4)]

    def delete(reference, project=""):
        return world.user.delete(f"/envs/{reference}", headers={"X-Freesolo-Project-Id": project})

    assert delete("sums", "other").status_code == 404
    assert [one["pinned"] for one in delete(pinned[0]).json() + delete("sums", "p1").json()] == pinned[:2]
    assert len(delete("sums").json()) == 2
    assert (delete("sums").status_code, world.user.get("/envs").json()) == (404, [])


def test_a_run_pins_its_environment_and_outlives_it(world, tmp_path):
    pinned = world.push(tar_gz(ENTRY)).json()["pinned"]
    run = submit(world, "org/project/sums").json()
    assert run["spec"]["environment"]["id"] == pinned
    assert submit(world, pinned[:12], {"code/environment.py": ENTRY["environment.py"]}).status_code == 201
    assert "are not those of sums@" in submit(world, "sums", {"code/environment.py": b"other"}).json()["detail"]
    assert "does not name a pushed environment" in submit(world, "/home/me/env").json()["detail"]
    assert submit(world, "/home/me/sums.py", {"code/sums.py": b""}).json()["spec"]["environment"]["id"].endswith(".py")
    assert "clone the repository" in submit(world, "github:owner/repo").json()["detail"]

    world.user.delete("/envs/sums")
    assert "environment.id: no environment `sums`" in submit(world, "sums").json()["detail"]
    worker = world.worker()
    package = worker.get("/worker/assignment").json()["package"]
    (tmp_path / "package").write_bytes(worker.get(f"/worker/artifacts/{package}").content)
    unpack(tmp_path / "package", tmp_path / "away")
    assert (tmp_path / "away/code/environment.py").read_bytes() == ENTRY["environment.py"]


UNSOUND = {
    "absolute": (lambda: tar_gz({"/train/a": b""}), "outside its folder"),
    "parent": (lambda: tar_gz({"train/../../a": b""}), "outside its folder"),
    "parent in pax": (lambda: tar_gz({header("train/a", pax_headers={"path": "../a"}): b""}), "outside its folder"),
    "global name": (lambda: tar_gz({"train/a": b""}, pax_headers={"path": "../a"}), "two names"),
    "backslash": (lambda: tar_gz({"train/..\\a": b""}), "backslash"),
    "symlink": (lambda: tar_gz({header("train/a", type=tarfile.SYMTYPE, linkname=".."): b""}), "symbolic link"),
    "hard link": (lambda: tar_gz({header("train/a", type=tarfile.LNKTYPE, linkname="b"): b""}), "hard link"),
    "device": (lambda: tar_gz({header("train/a", type=tarfile.CHRTYPE): b""}), "device"),
    "twice": (lambda: tar_gz({"train/a": b"", "./train/a": b""}), "twice"),
    "file as folder": (lambda: tar_gz({"train/a": b"", "train/a/b": b""}), "twice"),
    "sparse": (lambda: raw(header("train/a", type=tarfile.GNUTYPE_SPARSE)), "sparse"),
    "sparse in pax": (lambda: tar_gz({header("train/a", pax_headers={"GNU.sparse.size": "9"}): b""}), "sparse"),
    "huge file": (lambda: raw(header("train/a", size=2**40)), "iB unpacked"),
    "negative size": (lambda: raw(header("train/a", size=-512)), "negative"),
    "huge header": (lambda: raw(header("x", type=tarfile.XHDTYPE, size=2**32)), "header of more than"),
    "hidden tail": (lambda: raw(then=bytes(1024) + b"more"), "data after its end"),
    "cut short": (lambda: tar_gz({"train/a": b"1"})[:-6], "not a sound tar.gz"),
    "not gzip": (lambda: b"PK\3\4", "not a sound tar.gz"),
}


@pytest.mark.parametrize("case", UNSOUND)
def test_an_unsound_archive_is_refused_wherever_it_arrives(strict, tmp_path, case):
    archive = UNSOUND[case][0]()
    message = UNSOUND[case][1]
    for response in (
        strict.push(archive),
        strict.user.post("/runs", json={"spec": SPEC, "package": strict.upload(archive)}),
    ):
        assert response.status_code == 422
        assert message in response.json()["detail"]
    (tmp_path / "archive").write_bytes(archive)
    with pytest.raises(InputError, match=message):
        unpack(tmp_path / "archive", tmp_path / "away")
    assert {path.name for path in tmp_path.iterdir()} <= {"archive", "away"}
    assert strict.user.get("/envs").json() == strict.user.get("/runs").json() == []


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (lambda: tar_gz({"sums/environment.py": b""}), "no environment.py at its root"),
        (lambda: tar_gz(ENTRY | {".flash-entry": b"../a.py"}), "must hold the name of a .py file"),
        (lambda: tar_gz({"environment.py": b"\nkey = 'hf_" + b"aB3" * 12 + b"'"}), "environment.py line 2"),
        (lambda: tar_gz(ENTRY | {f"{n}/a/b/c/d": b"" for n in range(1000)}), "5,000 files and folders"),
        (lambda: tar_gz(ENTRY) + gzip.compress(bytes(2**25), 1), "more headers or padding"),
        (
            lambda: tar_gz({header(".", type=tarfile.DIRTYPE, uname="a" * 60_000): b"" for _ in range(400)}),
            "more headers",
        ),
        (lambda: tar_gz(ENTRY) + bytes(2**26), "64 MiB compressed"),
    ],
)
def test_an_environment_that_cannot_be_stored_says_why(strict, archive, message):
    assert message in strict.push(archive()).json()["detail"]


def test_an_archive_that_swells_is_refused_without_being_held(strict):
    content = gzip.compress(bytes(2**20)) * 32
    archive = raw(header("a", size=2**25)) + content + raw(header("b", size=225 * 2**20))
    tracemalloc.start()
    response = strict.push(archive)
    (_, peak) = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "256 MiB unpacked" in response.json()["detail"]
    assert peak < 2**24


def test_a_huge_body_is_refused_with_or_without_a_stated_length(strict):
    assert strict.user.post("/envs", content=b"{}", headers={"Content-Length": str(2**40)}).status_code == 413
    assert strict.user.post("/envs", content=iter([bytes(2**20)] * 97)).status_code == 413
