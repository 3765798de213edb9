"""Image files: which are taken, and how they are opened. Pillow is imported only once there is one."""

import base64
import contextlib
import hashlib
import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from flash.core.errors import InputError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

# By how their files begin.
FORMATS = {
    "PNG": rb"\x89PNG\r\n",
    "JPEG": rb"\xff\xd8\xff",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0\0\0",
    "TIFF": rb"II\*\0|MM\0\*",
}
MAX_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000
MAX_RATIO = 200  # Qwen's processors refuse more.
MAX_IMAGES = 64
"""In one conversation."""
_ORIENTATION = 0x0112


@dataclass(frozen=True, repr=False)
class ImageData:
    """An image file that is known to open. Equal files are held once."""

    data: bytes = field(compare=False)
    digest: str
    size: tuple[int, int] = field(compare=False)

    @classmethod
    def of(cls, data: bytes, size: tuple[int, int] | None = None) -> "ImageData":
        """`size` is given for a file that has been checked before."""
        digest = hashlib.sha256(data).hexdigest()
        image = _HELD.get(digest)
        if image is None:
            if size is None:
                with _opened(data) as file:
                    size = _upright_size(file)
                    file.draft(None, (1, 1))  # A JPEG is still read to its end, at an eighth of its size.
                    file.load()
            image = _HELD[digest] = cls(data, digest, size)
        return image

    def __repr__(self) -> str:
        """Rows' keys hold this, so it must not change."""
        return f"[image {self.size[0]}x{self.size[1]} {self.digest[:12]}]"


_HELD: WeakValueDictionary[str, ImageData] = WeakValueDictionary()


def format_of(data: bytes) -> str | None:
    """A key of FORMATS, by the file's first bytes."""
    return next((name for name, start in FORMATS.items() if re.match(start, data, re.DOTALL)), None)


def data_uri(data: bytes) -> str:
    """The file as a `data:` URI."""
    return f"data:image/{str(format_of(data)).lower()};base64,{base64.b64encode(data).decode()}"


def open_image(data: bytes) -> "Image":
    """Of an animation, the first frame."""
    with _opened(data) as file:
        return to_rgb(file)


def to_rgb(image: "Image") -> "Image":
    """In RGB and upright, with white behind what is transparent."""
    from PIL import Image, ImageOps

    _require_known_range(image)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip these to white.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def size_of(data: bytes) -> tuple[int, int]:
    """Width and height, from the header alone."""
    with _opened(data) as file:
        return _upright_size(file)


def _require_known_range(image: "Image") -> None:
    """Pillow would clip these to 0..255, which leaves most of them all black or all white."""
    if image.mode in ("I", "F"):
        raise InputError("the image's pixels are signed, 32-bit or fractions, so white is unknown; save it with 8 bits")


def _upright_size(file: "Image") -> tuple[int, int]:
    from PIL import Image

    # A PNG's own `getexif` would decode it all. A miss costs nothing: turning an image changes no count of tokens.
    turned = file.format != "TIFF" and Image.Image.getexif(file).get(_ORIENTATION) in (5, 6, 7, 8)
    return (file.height, file.width) if turned else file.size


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    if len(data) > MAX_BYTES:
        raise InputError(f"the image is over {MAX_BYTES >> 20} MiB; scale it down, or save it as JPEG")
    too_large = f"the image has over {MAX_PIXELS:,} pixels; scale it down"
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # The limit here is lower.
    try:
        with Image.open(io.BytesIO(data), formats=list(FORMATS)) as file:
            width, height = file.size
            if width * height > MAX_PIXELS:
                raise InputError(too_large)
            if max(width, height) > MAX_RATIO * min(width, height):
                raise InputError(f"the image is {width}x{height}: one side is over {MAX_RATIO} times the other")
            _require_known_range(file)
            yield file
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except UnidentifiedImageError:
        if data.startswith(b"version https://git-lfs"):
            raise InputError("the image is only a Git LFS pointer; run `git lfs pull`") from None
        raise InputError(f"the image is damaged, or is none of {', '.join(FORMATS)}") from None
    except InputError:
        raise
    except Exception as error:  # Pillow's decoders raise all kinds.
        raise InputError(f"the image is damaged: {first_line(error)}") from None
