"""Any image file as upright RGB."""

import warnings
from typing import IO, TYPE_CHECKING

import numpy as np

from megatrain.workloads.files import DamagedFile

if TYPE_CHECKING:
    from PIL.Image import Image

ENDINGS = frozenset(".jpg .jpeg .jfif .png .bmp .gif .webp .tif .tiff .ppm .pgm".split())  # noqa: SIM905
# Not all that Pillow knows: for some formats it would start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")


def decode(file: str | IO[bytes], name: str) -> "Image":
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings(), Image.open(file, formats=_FORMATS) as opened:
            warnings.simplefilter("ignore")  # Of odd EXIF data, which many a whole photo has.
            return _as_rgb(ImageOps.exif_transpose(opened))
    except Image.UnidentifiedImageError:
        raise DamagedFile(name, "it is not an image") from None
    except Exception as error:  # Decoders raise many kinds.
        raise DamagedFile(name, getattr(error, "strerror", None) or error) from None


def _as_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # The colour of a transparent pixel may be anything.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
