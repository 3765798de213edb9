"""Images as people give them: in a column, in a part of a message, as a path, a data URI or a Python object."""

import ast
import base64
import binascii
import io
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from urllib.parse import unquote

from flash.core.errors import InputError
from flash.core.images import MAX_IMAGES, ImageData, as_seen, format_of
from flash.core.messages import IMAGE, Message
from flash.core.wording import counted

Load = Callable[[Any], ImageData]
"""Makes a Picture of any of those forms."""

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


def loader(read: Callable[[str], bytes] | None = None) -> Load:
    """`read` gives the file at a path. Without it, only images that come whole are taken."""

    def load(given: Any) -> ImageData:
        if (source := source_of(given)) is None and isinstance(given, dict) and given:
            keys = ", ".join(f"`{key}`" for key in list(given)[:5])
            raise InputError(f"an object with {keys} holds no image; that must stand under `path`, `url` or `bytes`")
        if (path := path_of(source)) is None or read is None:
            return ImageData.of(_file(source))
        try:
            return ImageData.of(read(path))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    return load


INLINE = loader()


def source_of(given: Any) -> Any:
    """What a part, or a struct of the Hub's, wraps. None for a part that only marks an image's place."""
    while isinstance(given, dict):
        given = next((given[key] for key in _SOURCE_KEYS if not _is_empty(given.get(key))), None)
    return given


def path_of(source: Any) -> str | None:
    text = str(source) if hasattr(source, "__fspath__") else source
    if not isinstance(text, str) or not _PATH.fullmatch(text) or _URL.match(text := text.strip()):
        return None
    return unquote(text.removeprefix("file://")) if text.startswith("file://") else text.replace("\\", "/")


def is_pixels(value: Any) -> bool:
    """Whether it is an image itself, and no text that might name one."""
    return bool(format_of(value)) if isinstance(value, bytes) else hasattr(value, "getbands")


def is_image_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return is_pixels(value)
    return value["type"] in _PARTS if "type" in value else value.keys() == {"image"}


def is_inline(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("data:image/") and bool(_DATA_URI.match(value))


def looks_like_image(value: Any) -> bool:
    if not isinstance(source := source_of(value), str):
        return is_pixels(source) or hasattr(source, "__array_interface__") or bool(path_of(source))
    return is_inline(source) or bool(_PATH.fullmatch(source.partition("?")[0]) or _BARE_BASE64.match(source))


def listed(cell: Any) -> list[Any]:
    """The images of a cell, which may hold none, one, a list, or a list as text."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            try:
                cell = ast.literal_eval(cell.strip())
            except (ValueError, SyntaxError, RecursionError):
                raise InputError("the list of images is neither valid JSON nor a Python list") from None
    return [one for one in (cell if isinstance(cell, list | tuple) else [cell]) if not _is_empty(one)]


def with_images(messages: Sequence[Message], pictures: Sequence[ImageData] = (), asking: int = 0) -> list[Message]:
    """Puts a row's images into the parts that mark their places, or else at each `<image>`.

    With neither, they go before the text of the user's message number `asking`.
    """
    shown = [picture for message in messages for picture in message.get("images", ())]
    if not (shown or pictures):
        return list(messages)
    if pictures and not shown:
        messages = [_tagged(message) for message in messages]
    if places := sum(message.get("images", []).count(None) for message in messages):
        if places != len(pictures):
            raise InputError(
                f"the messages mark a place for {counted(places, 'image')}, "
                f"but the row's `image` or `images` column holds {len(pictures) or 'none'}"
            )
        rest = iter(pictures)
        messages = [m | {"images": [x or next(rest) for x in m["images"]]} if "images" in m else m for m in messages]
    elif added := [picture for picture in pictures if picture not in shown]:
        if not (questions := [message for message in messages if message["role"] == "user"]):
            raise InputError("the row has an image, but no message of the user's to show it in")
        question = questions[asking]
        changes = {"content": IMAGE * len(added) + _text_of(question), "images": added + question.get("images", [])}
        messages = [message | changes if message is question else message for message in messages]
    if (count := sum(len(message.get("images", ())) for message in messages)) > MAX_IMAGES:
        raise InputError(f"there are {count} images, and a conversation may have {MAX_IMAGES}")
    return list(messages)


def sent(value: Any) -> Any:
    """For JSON, on its way out of an environment's process."""
    return [base64.b64encode(value.data).decode(), *value.size] if isinstance(value, ImageData) else str(value)


def receive(messages: Iterable[Message]) -> None:
    """Makes Pictures again of what `sent` wrote."""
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
    if _URL.match(source := source.strip()):
        raise InputError(f"{source[:100]}: Flash fetches no image from a URL; download it, or give it as a data URI")
    if not ((head := _DATA_URI.match(source)) or _BARE_BASE64.match(source)):
        if path_of(source):
            raise InputError(f"{source[:100]}: here an image must come as a data URI, not as a path")
        raise InputError(
            f"`{source[:60]}` is neither an image's path (.png, .jpg, .webp, .gif, .bmp or .tiff) nor a data URI"
        )
    try:
        return base64.urlsafe_b64decode(unquote(source[head.end() if head else 0 :]) + "==")
    except (binascii.Error, ValueError):
        raise InputError("the image's base64 text is damaged or cut off") from None


def _encoded(pixels: Any) -> bytes:
    from PIL import Image

    try:
        image = as_seen(pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels))
        Image.frombytes("RGB", image.size, image.tobytes()).save(file := io.BytesIO(), "PNG", compress_level=1)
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
