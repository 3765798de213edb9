"""Image files: which are taken, and how they are opened. Pillow is imported only once there is one."""

import contextlib
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

from flash.core.errors import InputError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000
MAX_RATIO = 200  # Qwen's processors refuse more.
_ORIENTATION = 0x0112


def open_image(data: bytes) -> "Image":
    """In RGB and upright. What is transparent lies on white, and of an animation it is the first frame."""
    from PIL import Image, ImageOps

    with _opened(data) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # Pillow would clip these to white.
            image = image.convert("I").point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def size_of(data: bytes) -> tuple[int, int]:
    """Width and height when upright, from the header alone."""
    from PIL import Image

    with _opened(data) as file:
        # A PNG's own `getexif` would decode it all. Turning an image changes no count of its tokens.
        turned = file.format != "TIFF" and Image.Image.getexif(file).get(_ORIENTATION) in (5, 6, 7, 8)
        return (file.height, file.width) if turned else file.size


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    if len(data) > MAX_BYTES:
        raise InputError(f"the image takes {len(data) / 2**20:.1f} MiB, and the most is {MAX_BYTES >> 20} MiB")
    too_large = f"the image has over {MAX_PIXELS:,} pixels; scale it down"
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise InputError(too_large)
            if max(file.size) > MAX_RATIO * min(file.size):
                raise InputError(
                    f"the image is {file.width}x{file.height}: one side is over {MAX_RATIO} times the other"
                )
            yield file
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(too_large) from None
    except UnidentifiedImageError:
        raise InputError(f"the image is damaged, or is none of {', '.join(FORMATS)}") from None
    except InputError:
        raise
    except Exception as error:  # Pillow's decoders raise all kinds.
        raise InputError(f"the image is damaged: {first_line(error)}") from None
