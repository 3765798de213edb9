"""What ships of a folder, and of a single file."""

import os
import random
import shutil
import subprocess

import pytest

from flash.core.errors import InputError
from flash.envs.packaging.package import PackageLayout, pack, pack_environment, unpack
from flash.envs.packaging.selection import check_limits, select_files
from tests.support.harness.tasks import make_spec, write_files

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")
# In pieces, so that this file holds no token.
BODY = "Qx7" + "kP2mZr9LwB4tNc8VdH3sYf6JgA5uEe1"


@pytest.fixture(autouse=True)
def no_personal_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def select(root, files, entry=""):
    return select_files(write_files(root, {entry or "environment.py": ""} | files) / entry)


def blank(names):
    return dict.fromkeys(names.split(), "")


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, check=True).stdout


def test_a_folder_ships_whole_less_secrets_and_what_was_installed(tmp_path):
    kept = "credentials.py deep/er/notes.txt environment.py pyproject.toml secrets.py source/a.txt"
    secret = "ID_RSA a.pem credentials.json dataset/b.key dataset/prod.env secrets.toml"
    selection = select(tmp_path, blank(f"{kept} {secret} secrets/a.py .env .aws/config py/pyvenv.cfg node_modules/a"))
    assert (selection.root, selection.entry, selection.files) == (tmp_path, "environment.py", kept.split())
    assert selection.left_out == dict.fromkeys([*secret.split(), "secrets", ".env"], "looks like a secret") | {
        ".aws": "hidden, so it may hold secrets",
        "py": "installed packages",
        "node_modules": "installed packages",
    }


def test_what_git_ignores_stays_behind_but_for_data_also_without_a_repository(tmp_path):
    rules = {".gitignore": "*.jsonl\nout/\ndataset*\nenvironment.py\n", "sub/.gitignore": "!keep.jsonl\n/own\n"}
    kept = "dataset/a.jsonl datasets/out/b.jsonl environment.py own sub/keep.jsonl"
    selection = select(tmp_path, rules | blank(f"{kept} a.jsonl out/a sub/b.jsonl sub/own sub/dataset/c"))
    assert selection.files == kept.split()
    ignored = [name for name, reason in selection.left_out.items() if reason == "git ignores it"]
    assert ignored == ["a.jsonl", "out", "sub/b.jsonl", "sub/dataset", "sub/own"]


@needs_git
@pytest.mark.parametrize("rule", ["", "envs/", "/envs/*", "sums", "envs/sums/**", "*"])
def test_an_enclosing_repository_counts_but_cannot_ignore_the_whole_environment(tmp_path, rule):
    git(tmp_path, "init")
    outer = {".gitignore": f"*.log\n{rule}\n", ".git/info/exclude": "mine\n", "config/git/ignore": "*.bak\n"}
    root = write_files(write_files(tmp_path, outer) / "envs/sums", blank("a.log b.bak mine old.log sub/c.txt"))
    git(root, "add", "--force", "old.log")
    assert select(root, {}).files == ["environment.py", "old.log", "sub/c.txt"]


@needs_git
def test_random_ignore_files_mean_what_they_mean_to_git(tmp_path):
    chance = random.Random(0)
    files = blank("environment.py x.log y a/x.log a/y a/b/y a/b/z.txt a/a/y b/a/x.log b/y/z.txt b/#c")
    globs = ["a", "b", "y", "*", "**", "*.log", "[xz].*", "?", "\\#c", "[!a]"]
    git(write_files(tmp_path, files), "init")

    def rule():
        path = "/".join(chance.choices(globs, k=chance.choice([1, 1, 2, 3])))
        return chance.choice(["", "", "!"]) + chance.choice(["", "", "/"]) + path + chance.choice(["", "", "/", " "])

    for _ in range(60):
        rules = {f"{folder}.gitignore": "\n".join(rule() for _ in range(3)) for folder in ("", "a/", "b/")}
        by_git = git(write_files(tmp_path, rules), "ls-files", "--others", "--exclude-standard").split()
        assert set(select_files(tmp_path).files) == set(by_git) - set(rules) | {"environment.py"}, rules


def test_flashs_own_data_never_ships(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASH_DATA_DIR", str(tmp_path / "dataset/state"))
    for entry in ("", "environment.py"):
        assert select(tmp_path, blank("dataset/state/server.json"), entry).left_out == {
            "dataset/state": "Flash's own data"
        }
    with pytest.raises(InputError, match="FLASH_DATA_DIR"):
        select(tmp_path / "dataset/state", {})


def test_a_single_file_takes_its_data_docs_and_configs_and_nothing_else(tmp_path):
    kept = "README.md TRAINING.md TRAINING_CONTRACT.md dataset/a.csv datasets/b/c evaluations.py run.toml sums.py"
    kept += " test.json train.jsonl"
    others = blank("environment.py other.jsonl pyproject.toml secrets.toml mine.toml sub/d.toml dataset/a.pem")
    selection = select(tmp_path, blank(kept) | others | {".gitignore": "mine.toml\n*.jsonl"}, "sums.py")
    assert (selection.entry, selection.files) == ("sums.py", kept.split())
    assert list(selection.left_out) == ["dataset/a.pem", "mine.toml", "secrets.toml"]


@pytest.mark.parametrize(
    ("code", "ships", "stays"),
    [
        pytest.param("import a", {"a.py": "from b import x", "b.py": "import a, main"}, "c.py", id="transitive"),
        pytest.param("", {"evaluations.py": "import a", "a.py": ""}, "b.py", id="evaluations"),
        pytest.param("def f():\n import a", blank("a.py"), "f.py", id="in a function"),
        pytest.param(
            "importlib.import_module('a.x'); __import__('b'); import_module(c)",
            blank("a.py b.py"),
            "c.py",
            id="literal",
        ),
        pytest.param("import_module('p.' + x); import_module(f'q{x}')", blank("p/a.py"), "q.py", id="computed"),
        pytest.param("import p.a", blank("p/a.py p/t.txt b.py") | {"p/other.py": "import b"}, "a.py", id="whole"),
        pytest.param("from . import p", {"p/__init__.py": "from . import x"}, "x.py", id="relative"),
        pytest.param("import a", blank("a/__init__.py"), "a.py", id="package before module"),
        pytest.param("import a", blank("a.py"), "a/b.py", id="module before folder"),
        pytest.param("import a", blank("a.cpython-311-x86_64-linux-gnu.so"), "a.txt", id="compiled"),
        pytest.param("import secrets, json, pytest", {}, "secrets/a.py json/a.json pytest/log", id="installed first"),
        pytest.param("import a, b", {"a.py": "def (", "b.py": "\0"}, "c.py", id="does not parse"),
        pytest.param("import a", {"a.py": ""}, "", id="ignored by git"),
    ],
)
def test_the_imports_of_a_single_file(tmp_path, code, ships, stays):
    selection = select(tmp_path, {"main.py": code, ".gitignore": "a.py"} | ships | blank(stays), "main.py")
    assert selection.files == sorted(["main.py", *ships])


@pytest.mark.parametrize("entry", ["", "environment.py"])
def test_an_imported_package_called_secrets_is_code(tmp_path, entry):
    files = {"environment.py": "import secrets, credentials.load"}
    files |= blank("secrets/__init__.py secrets/prod.json credentials/load.py")
    selection = select(tmp_path, files, entry)
    assert selection.files == ["credentials/load.py", "environment.py", "secrets/__init__.py"]
    assert selection.left_out == {"secrets/prod.json": "looks like a secret"}


@pytest.mark.parametrize("entry", ["", "environment.py"])
def test_links_are_not_followed(tmp_path, entry):
    outside = write_files(tmp_path / "outside", {"a.py": "import c"})
    root = write_files(
        tmp_path / "env", {"environment.py": "import a, p", "p/b.py": ""} | blank("c.py" if entry else "")
    )
    for name, target in (("a.py", outside / "a.py"), ("dataset", outside), ("p/loop", root)):
        (root / name).symlink_to(target)
    os.mkfifo(root / "p/pipe.py")
    selection = select_files(root / entry)
    assert selection.files == ["environment.py", "p/b.py"]
    assert list(selection.left_out) == ["a.py", "dataset", "p/loop", "p/pipe.py"]


def test_a_file_counts_once_against_the_limits(tmp_path):
    files = {"main.py": "import main, dataset, dataset.a", "evaluations.py": "import dataset", "dataset/big": ""}
    selection = select(tmp_path, files, "main.py")
    os.truncate(tmp_path / "dataset/big", 255 * 2**20)
    check_limits(selection)
    os.truncate(tmp_path / "dataset/big", 256 * 2**20)
    with pytest.raises(InputError, match="limit of 256 MiB unpacked"):
        check_limits(selection)


def test_the_digest_follows_names_content_and_the_executable_bit_alone(tmp_path):
    def digest(root):
        return pack_environment(select_files(root), tmp_path / "archive").digest

    first, second = (write_files(tmp_path / name, {"environment.py": "", "é/run": "1"}) for name in "ab")
    os.utime(second / "é/run", (5, 5))
    (second / "é/run").chmod(0o600)
    # Stored runs and specs name digests, so this must never change.
    assert digest(first) == digest(second) == "669cd0c1a2109dd1f77b60fa9f9bd9061e5693888adba079956d2aebf6b48871"
    (second / "é/run").chmod(0o700)
    assert digest(first) != digest(second)
    unpack(tmp_path / "archive", tmp_path / "c")
    assert digest(tmp_path / "c") == digest(second)


@pytest.mark.parametrize("token", [f"hf_{BODY}", f"fslo_{BODY}", f"pit_{BODY}", f"flash_{BODY}-a_bcD3fG"])
@pytest.mark.parametrize(
    ("before", "encoding"), [(10, "utf-8"), (10, "utf-16"), (2**20 - 9, "utf-8"), (2**20 - 262, "utf-8")]
)
def test_a_token_is_refused_with_its_file_and_line(tmp_path, token, before, encoding):
    root = write_files(tmp_path / "env", blank("environment.py dataset/a.txt"))
    (root / "dataset/a.txt").write_text(f'\n{" " * before}\n"\\n{token}"\n{"." * 999}', encoding)
    with pytest.raises(InputError, match=r"dataset/a\.txt line 3: this looks like a") as raised:
        pack_environment(select_files(root), tmp_path / "archive")
    assert BODY not in str(raised.value)


def test_names_and_placeholders_are_not_tokens(tmp_path):
    text = f"""hf_hub_download hf_{"x" * 34} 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 rlhf_{BODY} cockpit_{BODY}
    pit_stop_duration_in_seconds_2023 fslo_your_api_key_goes_here flash_attention_with_sliding_window_and_sinks_v2a"""
    pack_environment(select(tmp_path / "env", {"README.md": text}), tmp_path / "archive")


def test_data_files_keep_their_names_and_their_order(tmp_path):
    names = [f"train-{number:05}-of-00012.jsonl" for number in range(12)]
    write_files(tmp_path, {f"shards/{name}": name for name in names} | blank("held.csv"))
    spec = make_spec(dataset=tmp_path / "shards", eval_dataset=tmp_path / "held.csv").environment
    pack(spec, tmp_path / "package")
    unpack(tmp_path / "package", tmp_path / "away")
    entry, train_files, eval_files = PackageLayout.of(spec, tmp_path / "away")
    assert [file.name for file in train_files] == [file.read_text() for file in train_files] == names
    assert (entry, [file.name for file in eval_files]) == (None, ["held.csv"])
