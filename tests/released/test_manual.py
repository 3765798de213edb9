"""Every program of the released manual, against today's code. A block is known by its page and its line there.

The tables below say of each block whether it is run, run in part, or only parsed.
"""

import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest
import typer
import yaml
from huggingface_hub import constants

from flash.cli.main import app
from flash.client import Client
from flash.spec.loading import load_spec
from tests.released.upgraded import read_fixture
from tests.support.fakes.hub import TOKEN, FakeHub
from tests.support.harness.attempts import Played
from tests.support.harness.command import wait_until, write_rows
from tests.support.harness.control_plane import World
from tests.support.harness.http_server import Command
from tests.support.harness.manual import faults
from tests.support.harness.replica import Replica
from tests.support.harness.services import program
from tests.support.harness.tasks import AGREE, ROWS, write_files
from tests.support.models.tiny import write_model
from tests.support.models.vision import png, write_vision_model
from tests.support.paths import ROOT

DOCS = read_fixture("docs")
TEXT = {place: block["text"] for place, block in DOCS.blocks.items()}

# Run in this order against `flash-server` and its real workers, with a tiny model under the name of the manual's.
# README.md:38 trains; after it, `flash train` gets --dry-run. LIGHTER names what else is cut short.
SESSION = """
    cli.md:27 ci.md:5 README.md:38 audit.md:5 dashboard.md:3 export.md:3 watch.md:33 serving.md:5 environments.md:6
    moving.md:9 packaging.md:6 TRAINING.md:109 wandb.md:3 wandb.md:58 images.md:61 images.md:83 machines.md:77
""".split()  # noqa: SIM905
LIGHTER = {"flash runs audit run-1a2b3c4d": "--no-weights", "flash models export run-1a2b3c4d": "--no-check"}
# Run as they stand against that server, but for its address and key.
CLIENT_PROGRAM = "api.md:10"
SERVING_PROGRAM = "serving.md:21"
CI_JOB = "ci.md:17"
CI_SCRIPT = [place for place, block in DOCS.blocks.items() if block["language"] == "bash"]
# Trained for a step in this process, as are the examples. Each has the lines that its page leaves to the reader.
IMPORTS = "from flash.envs import *\n"
ENVIRONMENTS = {
    "TRAINING.md:19": "",
    "environments.md:14": "",
    "environments.md:67": "Products.dataset = [{'input': '2 times 3?'}]\n"
    "Products.score_response = lambda self, example, text: len(text)\nload_environment = Products",
    "environments.md:90": "",
    "moving.md:53": "",
    "vision.md:49": "Maze.dataset = [{'input': 'Go.'}]\nMaze.max_episode_turns = lambda self, example: 2\n"
    f"Maze.move = lambda self, example, text: {png()!r}\n"
    "Maze.score_response = lambda self, example, text: len(text)\nload_environment = Maze",
}
MOVING_SPEC = "moving.md:62"
IMAGE_ROW = "vision.md:6"
# Every other block in these languages is only parsed: a part of a spec, or commands that rent, build or measure.
PARSED = {"sh": "sh", "console": "console", "indented": "sh", "toml": "toml"}
# Printed output, a diagram, and the configuration of Kubernetes and nginx.
NO_PROGRAMS = ["README.md:16", "api.md:193", "architecture.md:3", "images.md:124", "self-hosting.md:62"]

# The one break that these programs meet. CHANGELOG.md has it, with this step.
TESTS_MOVED = "The tests are in folders that mirror the source"
MOVED = {
    "tests.with_services": "tests.support.harness.with_services",
    "tests/test_images.py": "tests/e2e/test_container_images.py",
    "tests/test_simulation.py": "tests/server/test_simulation.py",
    "tests/test_ranks.py": "tests/engine/test_ranks.py",
    "tests/test_rank_processes.py": "tests/e2e/test_multi_gpu.py",
    "tests/test_balance.py": "tests/engine/test_partition.py",
}
# The manual never wrote this name, which `flash.envs` has for another class. The client returns it.
RENAMED = {("flash.core.wire", "Environment"): "EnvironmentVersion"}

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE_URL = "https://flash.example.com"
SHORT_RUN = "\n[train]\nmax_steps = 50\nbatch_size = 4\nlearning_rate = 1e-3\neval_examples = 20\neval_every = 20\n"


def test_no_block_is_left_out():
    run = {CLIENT_PROGRAM, SERVING_PROGRAM, CI_JOB, IMAGE_ROW, *CI_SCRIPT, *ENVIRONMENTS}
    others = {place for place, block in DOCS.blocks.items() if block["language"] not in PARSED}
    assert others <= {*run, *NO_PROGRAMS}


def test_every_command_spec_and_variable_is_still_accepted(tmp_path):
    assert TESTS_MOVED in (ROOT / "CHANGELOG.md").read_text()
    # A search of the code would miss the variables whose names it builds from a cloud's.
    variables = [name for name in DOCS.variables if not re.fullmatch("FLASH_(RUNPOD|LAMBDA|VAST)_URL", name)]
    parts = [f"`{span}`" for span in (*DOCS.inline_commands, *variables)]
    for place, block in DOCS.blocks.items():
        if block["language"] in PARSED and place not in NO_PROGRAMS:
            # A synopsis has options in brackets, and its route beside it. The parser expands no `*`.
            text = re.sub(r" \[--[^]]*\]| +(GET|POST) /v1\S+|\*(?=\.py)", "", block["text"])
            for old, new in MOVED.items():
                text = text.replace(old, new)
            parts.append(f"```{PARSED[block['language']]}\n{text}```")
    page = tmp_path / "released.md"
    page.write_text("\n\n".join(parts))
    assert list(faults(page)) == []


def test_every_option_name_and_route_of_the_reference_is_still_there(tmp_path):
    top = typer.main.get_command(app)
    for words, options in DOCS.options.items():
        command = top
        for word in words.split()[1:]:
            command = command.commands[word]
        assert set(options) <= {name for one in command.params for name in one.opts + one.secondary_opts}, words
    for method, parameters in DOCS.client_methods.items():
        today = inspect.signature(getattr(Client, method)).parameters
        assert [name for name in today if name in parameters] == parameters, method
    for module, names in DOCS.names.items():
        for name in names:
            assert hasattr(import_module(module), RENAMED.get((module, name), name)), f"{module}.{name}"
    paths = World(tmp_path).user.get("/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path.removeprefix('/v1')}" for path in paths for method in paths[path]}
    assert set(map(without_names, DOCS.routes)) <= set(map(without_names, routes))


def without_names(route):
    return re.sub(r"\{[^}]*\}", "{}", route)


def write_examples(folder):
    """With a few rows in place of the public data, which the reader has to download."""
    banking = "text,category\n" + "".join(f"item {number},ok\n" for number in range(40))
    gsm8k = "".join(json.dumps({"question": f"{n} and 1?", "answer": f"#### {n + 1}"}) + "\n" for n in range(40))
    data = {"banking77/train.csv": banking, "banking77/test.csv": banking.replace("item", "case")}
    data |= {"gsm8k/train.jsonl": gsm8k, "gsm8k/test.jsonl": gsm8k.replace("and 1", "plus one, then")}
    write_files(folder, DOCS.examples | {f"examples/data/{name}": text for name, text in data.items()})


def train_one_step(spec_file, model):
    spec = load_spec(spec_file)
    train = {"max_steps": 1, "eval_examples": 2, "max_completion_tokens": 4, "max_context_tokens": 2048}
    train |= {"batch_size": 2} if spec.algorithm == "sft" else {"prompts_per_step": 1, "group_size": 2}
    train |= {"teacher_model": model} if spec.algorithm == "opd" else {}
    overrides = [f"model={model}", *(f"train.{key}={value}" for key, value in train.items())]
    played = Played(spec_file.parent / "run", load_spec(spec_file, overrides=overrides).to_tables())
    assert [(saved.step, saved.final) for saved in played.of("saved")] == [(1, True)]
    assert not played.metrics[0].get("reward_failures") and not played.metrics[0].get("reward_crashes")


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.mark.parametrize("name", [name for name in DOCS.examples if name.endswith(".toml")])
def test_an_example_trains(name, tmp_path, tiny_model, vision_model):
    write_examples(tmp_path)
    if name == "examples/banking77-opd.toml":  # Its header says that the command line names the teacher.
        (tmp_path / name).write_text(f'{DOCS.examples[name]}teacher_model = "{tiny_model}"\n')
    train_one_step(tmp_path / name, vision_model if "vision" in name else tiny_model)


def test_the_examples_script_writes_their_rows(tmp_path):
    write_files(tmp_path, DOCS.examples)
    (tmp_path / "examples/sft/tickets.csv").unlink()
    subprocess.run([sys.executable, tmp_path / "examples/generate_data.py"], check=True)
    assert (tmp_path / "examples/sft/tickets.csv").read_text() == DOCS.examples["examples/sft/tickets.csv"]


@pytest.mark.parametrize("place", ENVIRONMENTS)
def test_an_environment_trains(place, tmp_path, tiny_model, vision_model):
    code = TEXT[place]
    spec = TEXT[MOVING_SPEC]
    if ENVIRONMENTS[place]:
        code = f"{IMPORTS}{code}\n{ENVIRONMENTS[place]}\n"
    if "reward_funcs" not in code:  # It has rows of its own.
        spec = re.sub("dataset = .*", "", spec)
    write_rows(tmp_path / "train.jsonl", [{"prompt": row["input"], "answer": "ok"} for row in ROWS])
    write_files(tmp_path, {"rewards.py": code, "spec.toml": spec})
    train_one_step(tmp_path / "spec.toml", vision_model if "vision" in place else tiny_model)


def test_the_row_with_an_image_trains(tmp_path, vision_model):
    spec = f'model = "{MODEL}"\nenvironment.dataset = "rows.jsonl"'
    write_files(tmp_path, {"rows.jsonl": TEXT[IMAGE_ROW], "spec.toml": spec, "photos/0412.jpg": ""})
    (tmp_path / "photos/0412.jpg").write_bytes(png())
    train_one_step(tmp_path / "spec.toml", vision_model)


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    """In it, the manual's model is a tiny one, wide enough to become sure of an answer."""
    cache = tmp_path_factory.mktemp("hub")
    repository = cache / f"models--{MODEL.replace('/', '--')}"
    write_model(repository / "snapshots" / ("0" * 40), hidden_size=96, initializer_range=0.1)
    write_files(repository, {"refs/main": "0" * 40})
    return cache


@pytest.fixture
def server(hub_cache, tmp_path, monkeypatch):
    """The test is in a user's folder, with the README's spec, and her variables name this server."""
    (tmp_path / "server").mkdir()
    variables = {"FLASH_API_KEY": "key", "FLASH_DEVICE": "cpu", "HF_HUB_CACHE": str(hub_cache), "HF_HUB_OFFLINE": "1"}
    with Replica(tmp_path / "server", FLASH_HOST_PROVIDERS="local", FLASH_PROVIDERS="local", **variables) as replica:
        variables |= {"FLASH_API_URL": replica.url, "FLASH_DATA_DIR": str(tmp_path / "data"), "HOME": str(tmp_path)}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER", "WANDB_API_KEY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        tickets = "ticket,team\n" + "".join(f"{row['input']},ok\n" for row in ROWS)
        files = {"spec.toml": TEXT["README.md:27"] + SHORT_RUN, "tickets.csv": tickets}
        files |= {"env/environment.py": AGREE, "sums/environment.py": AGREE}
        monkeypatch.chdir(write_files(tmp_path / "work", files))
        write_examples(Path.cwd())
        yield replica
        # Workers would outlive the server.
        with Client() as client:
            for deployment in client.deployments():
                client.undeploy(deployment.model)
            wait_until(lambda: not client.usage().open_machines)


def run_python(place, server):
    code = TEXT[place].replace(EXAMPLE_URL, server.url).replace('"..."', '"key"')
    exec(compile(code, place, "exec"), {})


@pytest.mark.slow
def test_the_shell_sessions_run(server, capsys, monkeypatch):
    flash = Command(capsys, monkeypatch)
    run = None
    lines = [line.removeprefix("$ ") for place in SESSION for line in TEXT[place].splitlines()]
    for line in (line for line in lines if line.startswith("flash ")):
        named = re.sub(r"\b(RUN|run-1a2b3c4d|SHORT|REINFORCED|FULL)\b", str(run), line)
        words = shlex.split(named.replace(EXAMPLE_URL, server.url), comments=True)[1:]
        words += [option for start, option in LIGHTER.items() if line.startswith(start)]
        if words == ["train", "spec.toml"] and not run:
            run = flash.json(*words)["id"]
            continue
        if words[0] == "train" and not {"--dry-run", "--cost"} & set(words):
            words.append("--dry-run")
        if words[:2] == ["models", "export"] and "--to" in words:
            words.append("--force")  # Several pages write to one folder.
        if words[:2] == ["models", "undeploy"]:
            run_python(SERVING_PROGRAM, server)
        with monkeypatch.context() as patch, closing(FakeHub()) as hub:
            if "--repository" in words:
                for name, value in {"ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
                    patch.setattr(constants, name, value)
                patch.setenv("HF_TOKEN", TOKEN)
            flash(*words, stdin="key\n")
    assert Path("adapter/adapter_model.safetensors").exists() and Path("model/model.safetensors").exists()


@pytest.mark.slow
def test_the_client_program_runs(server, capsys):
    run_python(CLIENT_PROGRAM, server)
    assert len(capsys.readouterr().out.splitlines()) == 50
    assert Path("adapter/adapter_model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["job", "script"])
def test_ci_trains_and_fetches_the_adapter(server, kind):
    steps = [step["run"] for step in yaml.safe_load(TEXT[CI_JOB])["jobs"]["train"]["steps"] if "run" in step]
    job = [step for step in steps if not step.startswith("pip install")]
    script = "\n".join(job if kind == "job" else [TEXT[place] for place in CI_SCRIPT])
    path = [Path(sys.executable).parent, Path(program("jq")).parent, Path(program("curl")).parent, *os.get_exec_path()]
    variables = os.environ | {"PATH": os.pathsep.join(map(str, path)), "GITHUB_RUN_ID": "1", "BUILD_ID": "1"}
    done = subprocess.run(["bash", "-ec", script], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert Path("adapter/adapter_model.safetensors").exists()
