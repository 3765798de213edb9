"""Images in rows: every way of giving one, from packing to the loaded example."""

import base64
import io
import json
import shutil
import unicodedata
from contextlib import closing

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from flash.common.workspace import Workspace
from flash.core.errors import InputError
from flash.core.images import FORMATS, MAX_BYTES, ImageData, open_image
from flash.core.messages import images_of, with_image_labels
from flash.data.formats.messages import clean_messages
from flash.envs.checks import check_task
from flash.envs.loading import open_task
from flash.envs.packaging.package import pack
from tests.support.harness.command import write_rows
from tests.support.harness.tasks import load_task, make_spec, write_files
from tests.support.models.vision import data_uri, png, saved

RED = png("red")
BLUE = png("blue")
NAMES = {RED: "<red>", BLUE: "<blue>"}
BASE64 = base64.b64encode(RED).decode()
QUESTION = {"type": "text", "text": "What?"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/pics").mkdir(parents=True)
    for name, data in {"pics/red.png": RED, "pics/blü e.PNG": BLUE, "cut.png": RED[:50], "../out.png": RED}.items():
        (tmp_path / "data" / name).write_bytes(data)
    (tmp_path / "data/link.png").symlink_to(tmp_path / "out.png")
    return tmp_path / "data"


def shipped(folder, **environment):
    """The examples as a worker reads them, which has the package and none of the user's files."""
    spec = make_spec(**environment)
    workspace = Workspace(folder.parent)
    pack(spec.environment, workspace.package)
    shutil.rmtree(folder)
    with closing(open_task(spec, workspace)) as task:
        return task.train


def said(example):
    return "|".join(
        with_image_labels(message, lambda x: NAMES.get(x.data, "<?>"))["content"] for message in example.prompt
    )


def asking(*parts, **columns):
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": "a"}], **columns}


def plain(**columns):
    return {"input": "What?", "output": "a", **columns}


def test_every_form_gives_the_same_messages(folder):
    both = ["pics/red.png", "./pics/blü e.PNG"]
    sharegpt = [{"from": "human", "value": "<image>\nWhat?\n<image>"}, {"from": "gpt", "value": "a"}]
    forms = {
        "<red>What?": [
            plain(image="pics/red.png"),
            plain(image=" pics\\red.png "),
            plain(image=str(folder / "pics/red.png")),
            plain(image=f"file://{folder}/pics/red.png"),
            plain(Image=data_uri(RED), images=None),
            plain(image=BASE64),
            plain(image={"$binary": {"base64": BASE64, "subType": "00"}}),
            plain(images=[{"bytes": None, "path": "pics/red.png"}]),
            {"input": [{"type": "image", "image": "pics/red.png"}, QUESTION], "output": "a"},
            asking({"type": "image_url", "image_url": {"url": data_uri(RED), "detail": "low"}}, QUESTION),
            asking({"type": "input_image", "image_url": "pics/red.png"}, QUESTION),
            asking({"type": "image", "source": {"type": "base64", "media_type": "x", "data": BASE64}}, QUESTION),
            asking({"type": "image", "text": None}, QUESTION, images=["pics/red.png"]),
            asking({"type": "image", "path": "pics/red.png"}, QUESTION, image=data_uri(RED)),
            asking(QUESTION, image="pics/red.png"),
            {"prompt": [{"role": "user", "content": "What?", "images": [BASE64]}], "completion": "a"},
        ],
        "<red><blue>What?": [plain(images=both), plain(images=json.dumps(both)), plain(images=repr(both))],
        "<red>What?<blue>": [
            {"conversations": sharegpt, "images": both},
            asking({"type": "image"}, QUESTION, {"type": "image"}, images=both),
        ],
        "Hi|Ho|<red>What?": [plain(image="pics/red.png", history=[["Hi", "Ho"]])],
        "<blue>What?": [plain(image=unicodedata.normalize("NFD", both[1]))],
        "<red>": [
            plain(input="", image="pics/red.png"),
            plain(input=data_uri(RED)),
            asking({"type": "image", "image": "pics/red.png"}, {"type": "text", "text": None}),
        ],
        "What?": [plain(image=""), plain(images=[]), plain(images="[]"), plain(photo="pics/red.png")],
        "<image>\nWhat?\n<image>": [{"conversations": sharegpt}],
    }
    examples = shipped(folder, dataset=write_rows(folder / "a.jsonl", [row for rows in forms.values() for row in rows]))
    assert [said(example) for example in examples] == [text for text, rows in forms.items() for _ in rows]
    assert len({example.key for example in examples}) == len(forms) and not any(one.drop_reason for one in examples)
    assert examples[0].input == "[image 16x16 " + ImageData.of(RED).digest[:12] + "]What?"
    assert examples[-2].warning.startswith("the image in `photo` is not shown")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_table_of_captions_needs_no_question(folder, encoding):
    (folder / "a.csv").write_text("image,caption\npics/red.png,a\npics/blü e.PNG,b\n", encoding)
    examples = shipped(folder, dataset=folder / "a.csv", input="image", output="caption")
    assert [(said(example), example.expected) for example in examples] == [("<red>", "a"), ("<blue>", "b")]


def test_parquet_holds_files_or_paths(folder):
    cells = [{"bytes": RED, "path": "gone.png"}, {"bytes": None, "path": "pics/blü e.PNG"}, None]
    table = {"input": ["What?"] * 3, "output": ["a"] * 3, "image": cells, "images": [[], None, [BLUE, RED]]}
    pyarrow.parquet.write_table(pyarrow.table(table), folder / "a.parquet")
    assert list(map(said, shipped(folder, dataset=folder))) == ["<red>What?", "<blue>What?", "<blue><red>What?"]


def test_pictures_that_are_pasted_into_a_workbook_are_not_skipped_in_silence(folder):
    book = openpyxl.Workbook()
    for row in (["input", "image", "output"], ["What?", None, "a"]):
        book.active.append(row)
    book.active.add_image(openpyxl.drawing.image.Image(io.BytesIO(RED)), "B2")
    book.save(folder / "a.xlsx")
    with closing(load_task(make_spec(dataset=folder / "a.xlsx"), folder.parent)) as task:
        assert said(task.train[0]) == "What?" and "skipped the pictures" in task.notes[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (plain(image="pics/gone.png"), "pics/gone.png: there is no such file in the data file's folder"),
        (plain(image="../out.png"), "../out.png: it lies outside the data file's folder"),
        (plain(image="link.png"), "link.png: it lies outside the data file's folder, or a link leads there"),
        (plain(image="cut.png"), "cut.png: the image is damaged"),
        (plain(image="a\0.png"), "it cannot be read"),
        (plain(image="a.jsonl"), "`a.jsonl` is neither an image's path"),
        (plain(image="https://example.com/a.png"), "Flash fetches no image from a URL"),
        (plain(image=7), "an image must be a path, a data URI, a file's bytes or a PIL image, not int"),
        (plain(image={"src": "pics/red.png"}), "an object with `src` holds no image"),
        (plain(image=data_uri(saved(Image.new("F", (2, 2), 0.5), "TIFF"))), "white is unknown"),
        (plain(image=data_uri(saved(Image.new("I", (2, 2), 3000), "TIFF"))), "white is unknown"),
        (plain(image="data:image/png;base64,A"), "base64 text is damaged"),
        (plain(image=data_uri(b"<svg/>")), "is none of PNG, JPEG"),
        (plain(image=data_uri(png("red", (402, 2)))), "one side is over 200 times the other"),
        (plain(images=["pics/red.png"] * 65), "there are 65 images, and a conversation may have 64"),
        (plain(output=data_uri(RED)), "the output is an image"),
        (plain(input="<image><image>", image="pics/red.png"), "mark a place for 2 images, but .* holds 1"),
        ({"messages": [{"role": "system", "content": [{"type": "image"}]}]}, "a message of the system holds an image"),
    ],
)
def test_a_bad_image_is_named_with_its_row(folder, row, cause):
    with pytest.raises(InputError, match=f"^a.jsonl line 2: .*{cause}"):
        shipped(folder, dataset=write_rows(folder / "a.jsonl", [plain(), row]))


def test_messages_alone_never_read_a_file(folder):
    with pytest.raises(InputError, match="must come as a data URI, not as a path"):
        clean_messages(asking({"type": "image", "image": str(folder / "pics/red.png")})["messages"])


def test_only_the_images_that_rows_show_ship_and_always_as_the_same_bytes(folder):
    (folder / "private.png").write_bytes(png(size=(200, 200)))
    rows = [plain(image="pics/red.png", input="private.png", note="private.png")]
    spec = make_spec(dataset=write_rows(folder / "a.jsonl", rows)).environment
    first = folder.parent / "first"
    pack(spec, first)
    (folder / "pics/red.png").write_bytes(RED)
    second = folder.parent / "second"
    pack(spec, second)
    assert first.read_bytes() == second.read_bytes() and first.stat().st_size < 2000


def test_rows_that_differ_only_in_their_image_are_no_duplicates(folder):
    rows = [plain(image="pics/red.png"), plain(image="pics/blü e.PNG"), plain(), plain(image=data_uri(RED))]
    task = load_task(make_spec(dataset=write_rows(folder / "a.jsonl", rows)), folder.parent)
    report = check_task(task, task.read(), "sft")
    assert list(map(str, report.problems)) == ["a.jsonl line 4: a duplicate of a.jsonl line 1"] and report.images == 3
    assert task.train[2].key == "251add662c54c4ff"  # As stored runs hold it.
    assert images_of(task.train[0].prompt)[0] is images_of(task.train[3].prompt)[0]


OPENER = """
class Asker:
    def build_prompt_messages(self, example, prompt_text):
        if "photo" in example.record:
            return [{"role": "user", "content": [{"type": "image", "image": example.record["photo"]}, "Own?"]}]
        return [{"role": "user", "content": f"Say: {example.input}"}]

def load_environment():
    return Asker()
"""


@pytest.mark.parametrize("inside", [True, False])
def test_an_environments_prompt_gets_the_rows_images_unless_it_shows_its_own(folder, inside):
    rows = [plain(image="../pics/red.png" if inside else "pics/red.png"), plain(image="python:3.11")]
    rows += [plain(photo=path) for path in ("pics/red.png", "pics/blü e.PNG")]
    rows += [asking({"type": "image", "image": "pics/blü e.PNG"}, QUESTION)]
    if inside:
        write_files(folder, {"environment.py": OPENER, "dataset/train.jsonl": "\n".join(map(json.dumps, rows))})
        examples = shipped(folder, id=folder)
    else:
        code = write_files(folder.parent / "code", {"environment.py": OPENER})
        examples = shipped(folder, id=code, dataset=write_rows(folder / "a.jsonl", rows))
    assert list(map(said, examples)) == ["<red>Say: What?", "Say: What?", "<red>Own?", "<blue>Own?", "<blue>Say: What?"]
    assert len({example.key for example in examples}) == 5


OBJECTS = """
import os, pathlib, numpy
from PIL import Image

class Table:  # As the `datasets` library has them.
    features = "{'image': Image(decode=True)}"
    def __len__(self):
        return 7
    def __iter__(self):
        return map(self.__getitem__, range(7))
    def __getitem__(self, index):
        path, clear = pathlib.Path(__file__).parent / "pics/red.png", Image.new("RGBA", (4, 4))
        images = [path, path.read_bytes(), clear, numpy.full((4, 4, 3), 9, "uint8")]
        if index < 4:
            return {"input": "What?", "image": images[index]}
        if index == 4:
            return {"prompt": [{"role": "user", "content": [{"type": "image", "image": Image.new("L", (4, 4), 5)}]}]}
        return {"input": "What?", "seed": index}

class Drawing:
    dataset = Table()
    def build_prompt_messages(self, example, prompt_text):
        noise = [Image.frombytes("L", (4, 4), os.urandom(16))] if "seed" in example.record else []
        return [{"role": "user", "content": [*noise, {"type": "text", "text": "What?"}]}]

def load_environment():
    return Drawing()
"""


def test_python_objects_are_images_and_keys_do_not_depend_on_chance(folder):
    spec = make_spec(id=write_files(folder, {"environment.py": OBJECTS}))
    with closing(load_task(spec, folder.parent)) as task, closing(load_task(spec, folder.parent)) as again:
        assert task.loads_alike() and [one.key for one in task.train] == [one.key for one in again.train]
        corners = [open_image(images_of(one.prompt)[0].data).getpixel((0, 0)) for one in task.train[:5]]
        assert corners == [(255, 0, 0), (255, 0, 0), (255, 255, 255), (9, 9, 9), (5, 5, 5)]
        assert len({one.key for one in task.train[1:]}) == 6


def test_an_image_is_opened_as_a_viewer_shows_it():
    image = Image.new("RGB", (32, 16), "black")
    image.paste("white", (0, 0, 16, 16))
    (exif := Image.Exif())[0x0112] = 6
    for format in ("JPEG", "PNG", "WEBP", "TIFF"):
        upright = open_image(saved(image, format, exif=exif)).convert("L")
        assert upright.size == (16, 32) and upright.getpixel((8, 4)) > 240 and upright.getpixel((8, 28)) < 15, format
    for data, colour in [
        (saved(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("P", (2, 2)), "GIF", transparency=0), (255, 255, 255)),
        (saved(Image.new("I;16", (2, 2), 257 * 100)), (100, 100, 100)),
        (saved(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF"), (255, 0, 0)),
    ]:
        assert open_image(data).getpixel((0, 0)) == colour


def test_an_image_may_have_only_so_many_bytes_and_pixels():
    with pytest.raises(InputError, match="over 20 MiB"):
        ImageData.of(RED + bytes(MAX_BYTES))
    with pytest.raises(InputError, match="over 50,000,000 pixels"):
        ImageData.of(saved(Image.new("1", (8000, 7000))))


@given(st.sampled_from(list(FORMATS)), st.floats(0, 1), st.binary(max_size=4), st.booleans())
def test_a_damaged_file_is_refused_at_once_or_opens_later(format, place, noise, cut):
    data = saved(open_image(png(size=(24, 24))), format)
    at = int(place * len(data))
    try:
        picture = ImageData.of(data[:at] + noise + (b"" if cut else data[at + len(noise) :]))
    except InputError:
        return
    assert sorted(open_image(picture.data).size) == sorted(picture.size)
