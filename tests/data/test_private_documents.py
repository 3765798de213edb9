"""Documents follow an environment's rules on what stays on the user's machine."""

import gzip
import tarfile

import pytest

from flash.cli.preflight.environment import check_in_place
from flash.core.errors import InputError
from flash.data.text.files import unread_files, with_documents
from flash.envs.packaging.package import pack
from tests.support.harness.tasks import make_spec, write_files

KEY = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3x"
PRIVATE = ["credentials.txt", "secrets/prod.txt", "private.md", "drafts/a.md", "node_modules/x/README.md"]


def packed(tmp_path, dataset):
    """The documents in the package, and the warnings."""
    environment = with_documents(make_spec(dataset=tmp_path / dataset)).environment
    pack(environment, tmp_path / "package")
    with tarfile.open(tmp_path / "package") as archive:
        names = [name.removeprefix("train/documents/") for name in archive.getnames()]
    return names, "\n".join(unread_files(environment, "sft"))


@pytest.mark.parametrize("dataset", ["handbook", "handbook/**/*"])
def test_private_files_are_left_out_and_named_unless_they_are_allowed(tmp_path, dataset):
    files = {"a.md": "text", ".gitignore": "private.md\ndrafts/"} | dict.fromkeys(PRIVATE, KEY)
    folder = write_files(tmp_path / "handbook", files)
    (folder / "link.md").symlink_to(folder / "private.md")
    names, said = packed(tmp_path, dataset)
    assert names == ["a.md"] and all(name in said for name in [*PRIVATE, "link.md", ".flash-allow"])
    (folder / ".flash-allow").write_text("private.md\nsecrets/prod.txt")
    assert packed(tmp_path, dataset)[0] == ["a.md", "private.md", "secrets/prod.txt"]


@pytest.mark.parametrize(
    ("where", "rules", "kept"),
    [
        (".gitignore", "data/\nb.txt", ["README.md", "a.txt"]),
        (".gitignore", "data/*\nb.txt", ["README.md", "a.txt"]),
        (".gitignore", "*.txt", ["README.md", "a.txt", "b.txt"]),
        ("data/.gitignore", "*", ["README.md", "a.txt", "b.txt"]),
    ],
)
def test_data_that_git_ignores_as_a_whole_is_trained(tmp_path, where, rules, kept):
    documents = dict.fromkeys(["data/README.md", "data/a.txt", "data/b.txt"], "text")
    write_files(tmp_path, documents | {".git/HEAD": "", where: rules})
    assert packed(tmp_path, "data")[0] == kept


def test_a_folder_of_private_files_alone_is_not_shipped_as_rows(tmp_path):
    write_files(tmp_path, {"handbook/credentials.txt": KEY})
    with pytest.raises(InputError, match=r"no document is left\n.*credentials.txt"):
        packed(tmp_path, "handbook")


@pytest.mark.parametrize(
    ("name", "dataset"), [("a.md", "handbook"), ("a.md", "handbook/a.md"), ("a.md.gz", "handbook/*.gz")]
)
def test_a_document_with_a_key_is_refused_unless_it_is_allowed(tmp_path, name, dataset):
    text = f"Log in with\n{KEY}".encode()
    folder = write_files(tmp_path / "handbook", {".flash-allow": ""})
    (folder / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    with pytest.raises(InputError, match=f"{name} line 2: this looks like a Hugging Face token") as refusal:
        packed(tmp_path, dataset)
    assert KEY not in str(refusal.value)
    assert not check_in_place(make_spec(dataset=tmp_path / dataset).environment, "sft", folder).ok
    (folder / ".flash-allow").write_text(name)
    assert packed(tmp_path, dataset)[0] == [name]
