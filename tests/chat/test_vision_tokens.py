"""Conversations with images, as tokens: against the models' own processors, in episodes, and in the quote."""

import json
import shutil

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.chat.templates.chat_template import TemplateRefusedError
from flash.chat.tokenizing.estimate import TokenEstimator
from flash.chat.vision import FAMILIES as KNOWN
from flash.core.errors import InputError
from flash.core.images import open_image, size_of
from flash.core.messages import IMAGE
from flash.data.formats.messages import clean_messages
from flash.data.prepare import choose_rows
from flash.data.statistics import make_profile
from flash.plan.catalog import MODELS
from tests.support.harness.command import write_rows
from tests.support.harness.scripted import RENDERER, scripted_stage
from tests.support.harness.tasks import load_task, make_spec
from tests.support.models.templates import template_text
from tests.support.models.vision import FAMILIES, data_uri, png, saved, write_vision_model

TEMPLATES = {"qwen3_5": "qwen3_5_nothink", "qwen3_5_moe": "qwen3_5_think", "llava": "llava_next"}
WIDE = png(size=(41, 18))
TALL = png(size=(90, 130), seed=1)
SMALL = png(size=(3, 5), seed=2)


@pytest.fixture(scope="module")
def renderers(tmp_path_factory):
    """Each family with its real template."""
    folders = {
        family: write_vision_model(
            tmp_path_factory.mktemp(family), family, template=template_text(TEMPLATES.get(family, family))
        )
        for family in FAMILIES
    }
    return {family: Renderer.load(ModelSource(str(folder))) for family, folder in folders.items()}


def turn(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": x} if isinstance(x, str) else part(x) for x in parts]}


def part(data):
    return {"type": "image_url", "image_url": {"url": data_uri(data)}}


def own_processor(family, renderer):
    name = {"qwen2_5_vl": "Qwen2_5_VL", "gemma3": "Gemma3", "llava": "Llava"}.get(family, "Qwen3VL")
    settings = {
        "gemma3": {"image_seq_length": 4},
        "llava": {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    }

    class WithoutVideo(getattr(transformers, f"{name}Processor")):  # Qwen's video processor needs torchvision.
        def check_argument_for_proper_class(self, *_):
            pass

    tokenizer = renderer.tokenizer
    parts = {"image_processor": renderer.vision.processor, "tokenizer": tokenizer}
    return WithoutVideo(**parts, chat_template=tokenizer.chat_template, **settings.get(family, {}))


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_pixels_are_those_of_the_models_own_processor(renderers, family):
    renderer = renderers[family]
    files = [WIDE, TALL, SMALL]
    given = [
        turn("system", "Look well."),
        turn("user", WIDE, "Which is larger?", TALL),
        turn("assistant", "The second."),
        turn("user", "And this? ", SMALL),
    ]
    tokens, images = renderer.prompt_with_images(clean_messages(given))

    processor = own_processor(family, renderer)
    marked = [m | {"content": [x if "text" in x else {"type": "image"} for x in m["content"]]} for m in given]
    text = processor.apply_chat_template(marked, add_generation_prompt=True, enable_thinking=False)
    theirs = processor(text=[text], images=[list(map(open_image, files))], add_special_tokens=False)
    assert tokens == list(theirs["input_ids"][0])
    inside = [at for image in images for at in range(image.at, image.at + image.length)]
    assert inside == [at for at, token in enumerate(tokens) if token == renderer.vision.token]
    assert [image.data for image in images] == files
    for name in renderer.vision.pixels(WIDE):
        assert np.array_equal(np.concatenate([renderer.vision.pixels(one)[name] for one in files]), theirs[name])

    sample = renderer.samples(clean_messages([*given, turn("assistant", "Tiny.")]))[-1]
    assert (sample.tokens[: len(tokens)], sample.images) == (tokens, images)
    assert "Tiny." in renderer.as_seen(sample.targets) and not set(inside) & set(sample.trained)


@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([1, 6]), st.sampled_from(["PNG", "JPEG"]))
def test_the_count_from_the_header_is_that_of_the_pixels(renderers, width, height, orientation, format):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(Image.new("RGB", (width, height)), format, exif=exif)
    vision = renderers["qwen3_5"].vision
    assert 4 * vision.length(*size_of(data)) == len(vision.pixels(data)["pixel_values"])


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "llava"])
def test_text_that_spells_an_image_stays_text(renderers, family):
    renderer = renderers[family]
    spelt = "".join(renderer.vision.spelling(renderer.tokenizer)).strip() + "!"
    messages = clean_messages([turn("user", spelt + IMAGE, WIDE), turn("assistant", "a"), turn("user", IMAGE + spelt)])
    tokens, (image,) = renderer.prompt_with_images(messages)
    assert tokens.count(renderer.vision.token) == image.length
    assert renderer.as_seen(tokens).count(spelt) == 2 and IMAGE in renderer.as_seen(tokens)


def test_a_template_that_only_the_processor_has_is_used(renderers, tmp_path):
    folder = shutil.copytree(renderers["llava"].tokenizer.name_or_path, tmp_path / "model")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template_text("llava_next")}))
    (folder / "chat_template.jinja").write_text(template_text("smollm2").replace("+ message['content'] +", "+"))
    messages = clean_messages([turn("user", WIDE, "What?")])
    assert Renderer.load(ModelSource(str(folder))).prompt(messages) == renderers["llava"].prompt(messages)
    (folder / "chat_template.json").unlink()
    with pytest.raises(TemplateRefusedError, match="shows 0 of these messages' 1 images"):
        Renderer.load(ModelSource(str(folder))).prompt(messages)


CAMERA = """
import json
from PIL import Image
from flash.envs import EnvironmentMultiTurn, EnvironmentStepResult

class Camera(EnvironmentMultiTurn):
    image_observations = True
    dataset = [{"input": "Go.", "image": Image.new("RGB", (16, 16), "red")}]

    def max_episode_turns(self, example):
        return 3

    def step_episode(self, example, messages, assistant_response):
        assert messages[0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
        view = Image.new("RGB", (32, 8 * len(messages)), "blue")
        return EnvironmentStepResult(False, [{"role": "user", "content": [{"type": "image", "image": view}, "Next?"]}])

    def score_episode(self, example, episode):
        json.dumps(episode.to_dict())
        return float(episode.turns[1].content.startswith("[image 32x16 "))

def load_environment():
    return Camera()
"""


def test_an_episode_grows_by_the_images_that_the_environment_shows(renderers, tmp_path):
    renderer = renderers["qwen2_5_vl"]
    placeholder = [renderer.vision.token, *renderer.end_tokens]
    with scripted_stage(tmp_path, CAMERA, renderer=renderer) as stage:
        plain, odd = stage.play(["a", "b", "c"], [placeholder] * 3)
        last = plain.turns[-1]
        (cramped,) = stage.play(["a", "b", "c"], context=len(last.prompt) - 8)
    assert stage.data.images and plain.score.value == odd.score.value == 1
    assert (last.prompt, last.images) == renderer.prompt_with_images(plain.messages[:5])
    assert (len(cramped.turns), cramped.out_of_room) == (2, True)
    for (sample,) in (plain.samples(), odd.samples()):  # A placeholder that was sampled stands for no image.
        assert [image.length for image in sample.images] == [4, 8, 16]
        assert [(image.at, image.data) for image in sample.images] == [(x.at, x.data) for x in last.images]
    assert len(json.dumps(plain.played)) < 500


LOOKING = """
from PIL import Image

def look(name: str):
    return ["Here:", Image.new("RGB", (16, 24), name)] if name == "red" else name

class Looking:
    image_observations, tools, dataset = %s, [look], ["Look."]
    def score_response(self, example, text):
        return 1.0

def load_environment():
    return Looking()
"""


def calling(name):
    return [f'<tool_call>\n{{"name": "look", "arguments": {{"name": "{name}"}}}}\n</tool_call>', "Seen."]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])  # One template has a place for tools.
def test_a_tool_may_return_an_image_but_its_text_is_never_a_path(renderers, tmp_path, family):
    (tmp_path / "env").mkdir()
    (tmp_path / "env/a.png").write_bytes(WIDE)
    with scripted_stage(tmp_path, LOOKING % True, renderer=renderers[family]) as stage:
        shown, named = stage.play(calling("red"), calling("a.png"))
    (image,) = shown.turns[1].images
    assert open_image(image.data).getpixel((0, 0)) == (255, 0, 0)
    assert "Here:" in stage.renderer.as_seen(shown.turns[1].prompt[: image.at])
    assert not named.turns[1].images and named.messages[2]["content"] == "a.png"


def test_images_that_were_not_announced_or_cannot_be_seen_are_refused(renderers, tmp_path):
    with scripted_stage(tmp_path, LOOKING % False, renderer=renderers["qwen3_vl"]) as stage:
        assert "set image_observations = True" in stage.play(calling("red"), "Seen.")[0].score.error
    refusal = pytest.raises(InputError, match=r"environment\.py: it sets image_observations, but the model takes no")
    with refusal, scripted_stage(tmp_path, LOOKING % True):
        pass


def data_of(tmp_path, images, renderer, **train):
    rows = [{"input": "What?", "output": "It.", "image": image and data_uri(image)} for image in images]
    spec = make_spec(dataset=write_rows(tmp_path / "a.jsonl", rows), train={"eval_examples": 0, **train})
    data = choose_rows(spec, load_task(spec, tmp_path), renderer, set())
    return data, make_profile(data, None, False, MODELS["Qwen/Qwen3.5-4B"], None)


def test_a_text_model_names_the_first_row_with_an_image(tmp_path):
    for renderer in (RENDERER, TokenEstimator()):
        with pytest.raises(InputError, match=r"a\.jsonl line 2: the row has an image, but the model takes no images"):
            data_of(tmp_path, [None, WIDE], renderer)


def test_a_row_that_its_image_makes_too_long_says_so(renderers, tmp_path):
    data, _ = data_of(tmp_path, [SMALL, TALL], renderers["qwen3_vl"], max_context_tokens=60)
    assert len(data.rows) == 1 and data.warnings[0].endswith(
        "a.jsonl line 2; the longest has 84 tokens, and their answers have 4 in all; one image there takes 54 tokens"
    )


@pytest.mark.parametrize("estimated", [False, True])
def test_the_profile_counts_images_and_shares_only_equal_ones(renderers, tmp_path, estimated):
    renderer = TokenEstimator(KNOWN["qwen3_5"]) if estimated else renderers["qwen3_vl"]
    red = png("red", (640, 480))
    blue = png("blue", (640, 480))
    none, same, other = (data_of(tmp_path, pair, renderer)[1] for pair in ([None] * 2, [red] * 2, [red, blue]))
    length = 300 if estimated else 54
    assert same.rows.tokens == other.rows.tokens == none.rows.tokens + length + 2
    assert 2 * other.rows.shared < 10 and 2 * same.rows.shared > length
    assert same.images and not none.images
