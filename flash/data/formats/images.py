"""Images as people give them: in a column or a part of a message, as a path, a data URI or a Python object."""

import ast
import base64
import hashlib
import io
import json
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from flash.core.errors import InputError
from flash.core.images import MAX_BYTES, MAX_IMAGES, ImageData, format_of, to_rgb
from flash.core.messages import IMAGE, Message
from flash.core.wording import counted

BUNDLE = ".images.zip"
"""Lies beside a data file in a run's package, which may hold far fewer files than a dataset has images."""

ImageLoader = Callable[[Any], ImageData]
"""Makes an ImageData of any of those forms."""

SUFFIXES = "png|jpe?g|jfif|webp|gif|bmp|tiff?"
UNREAD = ImageData(b"", "", (0, 0))
"""For a caller that needs a row's text, and not its images."""

_PATH = re.compile(rf"[^\n]{{1,1000}}\.({SUFFIXES})\s*", re.IGNORECASE)
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+]+://", re.IGNORECASE)
_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"(iVBORw0KGg|/9j/|R0lGOD|UklGR)[^.]{20,}$")
_PARTS = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "data", "base64", "image_url", "input_image", "image", "source", "url", "path", "$binary")
_TAG = re.compile(r"\n?<image>\n?")


def load_image(given: Any, read: Callable[[str], bytes] | None = None) -> ImageData:
    """An image in any of its forms. `read` gives the file at a path; without it, only inline images are taken."""
    source = source_of(given)
    if source is None and isinstance(given, dict) and given:
        keys = ", ".join(f"`{key}`" for key in list(given)[:5])
        raise InputError(f"an object with {keys} holds no image; that must stand under `path`, `url` or `bytes`")
    path = path_of(source)
    if path is None or read is None:
        return ImageData.of(_file(source))
    try:
        return ImageData.of(read(path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def source_of(given: Any) -> Any:
    """What a part, or a struct of the Hub's, wraps. None for a part that only marks an image's position."""
    while isinstance(given, dict):
        given = next((given[key] for key in _SOURCE_KEYS if not _is_empty(given.get(key))), None)
    return given


def path_of(source: Any) -> str | None:
    """The file path that an image's source names, if it names one."""
    text = str(source) if hasattr(source, "__fspath__") else source
    if not isinstance(text, str) or not _PATH.fullmatch(text) or _URL.match(text.strip()):
        return None
    text = text.strip()
    return unquote(text.removeprefix("file://")) if text.startswith("file://") else text.replace("\\", "/")


def is_pixels(value: Any) -> bool:
    """Whether it is an image itself, and no text that might name one."""
    return bool(format_of(value)) if isinstance(value, bytes) else hasattr(value, "getbands")


def is_image_part(value: Any) -> bool:
    """Whether it is an image among the parts of a message's content."""
    if not isinstance(value, dict):
        return is_pixels(value)
    return value["type"] in _PARTS if "type" in value else value.keys() == {"image"}


def is_inline(value: Any) -> bool:
    """Whether it is an image's data URI."""
    return isinstance(value, str) and value.startswith("data:image/") and bool(_DATA_URI.match(value))


def looks_like_image(value: Any) -> bool:
    """Whether it is an image in any form, or names one."""
    source = source_of(value)
    if not isinstance(source, str):
        return is_pixels(source) or hasattr(source, "__array_interface__") or bool(path_of(source))
    return is_inline(source) or bool(_PATH.fullmatch(source.partition("?")[0]) or _BARE_BASE64.match(source))


def cell_images(cell: Any) -> list[Any]:
    """The images of a cell, which may hold none, one, a list, or a list as text."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        cell = json_or_python(cell, "the list of images")
    return [one for one in (cell if isinstance(cell, list | tuple) else [cell]) if not _is_empty(one)]


def json_or_python(text: str, what: str) -> Any:
    """Parse a table's cell: JSON, or a Python literal, which is how pandas writes a list into a CSV file."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, RecursionError):
        return ast.literal_eval(text.strip())
    raise InputError(f"{what} is neither valid JSON nor a Python list")


def with_images(
    messages: Sequence[Message], images: Sequence[ImageData] = (), question_index: int = 0
) -> list[Message]:
    """Puts a row's images into the parts that mark their positions, or else at each `<image>`.

    With neither, they go before the text of the user's message number `question_index`.
    """
    shown = [image for message in messages for image in message.get("images", ())]
    if not (shown or images):
        return list(messages)
    if images and not shown:
        messages = [_tagged(message) for message in messages]
    if slots := sum(message.get("images", []).count(None) for message in messages):
        if slots != len(images):
            raise InputError(
                f"the messages mark a place for {counted(slots, 'image')}, "
                f"but the row's `image` or `images` column holds {len(images) or 'none'}"
            )
        rest = iter(images)
        messages = [m | {"images": [x or next(rest) for x in m["images"]]} if "images" in m else m for m in messages]
    elif added := [image for image in images if image not in shown]:
        questions = [message for message in messages if message["role"] == "user"]
        if not questions:
            raise InputError("the row has an image, but no message of the user's to show it in")
        question = questions[question_index]
        changes = {"content": IMAGE * len(added) + _text_of(question), "images": added + question.get("images", [])}
        messages = [message | changes if message is question else message for message in messages]
    count = sum(len(message.get("images", ())) for message in messages)
    if count > MAX_IMAGES:
        raise InputError(f"there are {count} images, and a conversation may have {MAX_IMAGES}")
    return list(messages)


def image_to_json(value: Any) -> Any:
    """An image as JSON, on its way out of an environment server. Anything else becomes text."""
    return [base64.b64encode(value.data).decode(), *value.size] if isinstance(value, ImageData) else str(value)


def restore_images(messages: Iterable[Message]) -> None:
    """Restore the images that `image_to_json` wrote, in place."""
    for message in messages:
        if "images" in message:
            message["images"] = [ImageData.of(base64.b64decode(data), (w, h)) for data, w, h in message["images"]]


def _file(source: Any) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, io.BytesIO):
        return source.getvalue()
    if hasattr(source, "__array_interface__"):
        return _encoded(source)
    if not isinstance(source, str):
        kind = "nothing" if source is None else type(source).__name__
        raise InputError(f"an image must be a path, a data URI, a file's bytes or a PIL image, not {kind}")
    source = source.strip()
    if _URL.match(source):
        raise InputError(f"{source[:100]}: Flash fetches no image from a URL; download it, or give it as a data URI")
    head = _DATA_URI.match(source)
    if not (head or _BARE_BASE64.match(source)):
        if path_of(source):
            raise InputError(f"{source[:100]}: here an image must come as a data URI, not as a path")
        raise InputError(
            f"`{source[:60]}` is neither an image's path (.png, .jpg, .webp, .gif, .bmp or .tiff) nor a data URI"
        )
    try:
        return base64.urlsafe_b64decode(unquote(source[head.end() if head else 0 :]) + "==")
    except ValueError:
        raise InputError("the image's base64 text is damaged or cut off") from None


def _encoded(pixels: Any) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    try:
        image = to_rgb(pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels))
        Image.frombytes("RGB", image.size, image.tobytes()).save(file, "PNG", compress_level=1)
    except (OSError, ValueError, TypeError, SystemError) as error:
        raise InputError(f"the image cannot be read: {error}") from None
    return file.getvalue()


def _tagged(message: Message) -> Message:
    if message["role"] not in ("user", "tool"):
        return message
    text, count = _TAG.subn(IMAGE, _text_of(message))
    return message | {"content": text, "images": [None] * count} if count else message


def _text_of(message: Message) -> str:
    return message["content"] if "images" in message else message["content"].replace(IMAGE, "")


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)  # pandas has NaN in an empty cell.


class MissingError(InputError):
    """The image is not in this folder or bundle. Another may have it."""


class ImageFolder:
    """Image files by paths that start at `base`, and stay within `limit`."""

    def __init__(self, base: Path, limit: Path | None = None, name: str = "the data file's folder") -> None:
        self._base = base
        self._limit = (limit or base).resolve()
        self._name = name

    def read(self, path: str) -> bytes:
        try:
            # A Mac takes both spellings of an accent for one name, so its rows and its files may differ.
            spellings = [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]
            found = next((one for one in spellings if (self._base / one).exists()), path)
            file = (self._base / found).resolve()
            if not file.is_relative_to(self._limit):
                raise MissingError(f"it lies outside {self._name}, or a link leads there; only files inside can ship")
            if not file.is_file():
                raise MissingError(f"there is no such file in {self._name}")
            with file.open("rb") as content:
                return content.read(MAX_BYTES + 1)  # Enough to be refused for its size.
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"it cannot be read ({getattr(error, 'strerror', None) or error})") from None


class ImageBundle:
    """Holds, for each path as a row spells it, the file or the reason why there is none."""

    def __init__(self, file: Path) -> None:
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise InputError("the images in the run's package are damaged") from None

    @staticmethod
    def write(file: Path, folder: ImageFolder, paths: Iterable[str]) -> None:
        with zipfile.ZipFile(file, "w") as bundle:
            for path in paths:
                try:  # A ZipInfo has a fixed date, so the same images give the same package.
                    bundle.writestr(zipfile.ZipInfo(_entry(path)), folder.read(path))
                except InputError as error:
                    bundle.writestr(zipfile.ZipInfo(f"{_entry(path)}.fault"), str(error))

    def read(self, path: str) -> bytes:
        data = self._content(_entry(path))
        if data is not None:
            return data
        fault = self._content(f"{_entry(path)}.fault") or b"no row of the data file names it, so it did not ship"
        raise MissingError(fault[:300].decode(errors="replace"))

    def _content(self, name: str) -> bytes | None:
        try:
            with self._zip.open(name) as content:
                return content.read(MAX_BYTES + 1)
        except KeyError:
            return None
        except (zipfile.BadZipFile, zlib.error, EOFError):
            raise InputError("its copy in the run's package is damaged") from None


def file_loader(data_file: Path | None, environment: Path | None = None) -> ImageLoader:
    """A loader that looks for a path beside the data file, then in the environment's folder."""
    name = "the environment's folder"
    stores: list[ImageFolder | ImageBundle] = []
    if data_file and environment and data_file.is_relative_to(environment):
        stores.append(ImageFolder(data_file.parent, environment, name))
    elif data_file:
        bundle = data_file.with_name(BUNDLE)
        stores.append(ImageBundle(bundle) if bundle.is_file() else ImageFolder(data_file.parent))
    if environment:
        stores.append(ImageFolder(environment, name=name))

    def read(path: str) -> bytes:
        faults = []
        for store in stores:
            try:
                return store.read(path)
            except MissingError as error:
                faults.append(error)
        raise faults[0]

    return partial(load_image, read=read)


def _entry(path: str) -> str:
    return hashlib.sha256(path.encode(errors="replace")).hexdigest()[:32]
