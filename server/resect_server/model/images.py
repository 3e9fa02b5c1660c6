"""From image files to what a network takes."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from resect_server.errors import InvalidRequest

FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF")
MAX_BYTES = 32 << 20
MAX_PIXELS = 64_000_000
# Only JPEG can be decoded at a reduced size. Any other format takes 4 bytes a pixel, and WebP's decoder 16.
MAX_PIXELS_BY_FORMAT = {"WEBP": 16_000_000} | dict.fromkeys(("PNG", "BMP", "GIF", "TIFF"), 32_000_000)
MIN_REDUCED_PIXELS = 2_000_000
"""An image is scaled down by the largest integer factor that leaves it this many, since processors copy it often."""
STRIP_ROWS = 64
# Resizing by the shorter side would blow a thin strip up.
MAX_ASPECT = 50
WHITE = 255


def check_image(name: str, data: bytes) -> None:
    """Checks the format and size from the header, and decodes no pixel."""
    with _open_image(name, data):
        pass


def decode(name: str, data: bytes, *, allow_reduction: bool = True) -> Image.Image:
    """Upright as a viewer shows it, in RGB, and with `allow_reduction` scaled down if it is large."""
    with _open_image(name, data) as image:
        if allow_reduction and (factor := _get_reduction_factor(image)) > 1:
            image.draft(None, (image.width // factor, image.height // factor))
        ImageOps.exif_transpose(image, in_place=True)
        factor = _get_reduction_factor(image) if allow_reduction else 1
        result = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
        # In strips, so that there is no second copy at full size.
        for row in range(0, result.height, STRIP_ROWS):
            strip = image.crop((0, row * factor, image.width, min(image.height, (row + STRIP_ROWS) * factor)))
            # Converting would clip 16-bit greys rather than scale them.
            strip = strip.point(lambda value: value / 257 + 0.5) if strip.mode == "I;16" else strip
            result.paste(strip.convert("RGB").reduce(factor), (0, row))
        return result


@contextmanager
def _open_image(name: str, data: bytes) -> Iterator[Image.Image]:
    if len(data) > MAX_BYTES:
        raise InvalidRequest(f"{name}: an image may have {MAX_BYTES >> 20} MiB")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if (pixel_count := image.width * image.height) > MAX_PIXELS:
            raise Image.DecompressionBombError
        if pixel_count > (limit := MAX_PIXELS_BY_FORMAT.get(image.format or "", MAX_PIXELS)):
            raise InvalidRequest(
                f"{name}: a {image.format} image may have {limit:,} pixels, and this has {pixel_count:,}: "
                "scale it down, or save it as JPEG"
            )
        if max(image.size) > MAX_ASPECT * min(image.size):
            raise InvalidRequest(f"{name}: one side of it is over {MAX_ASPECT} times the other")
        yield image
    except Image.DecompressionBombError:
        raise InvalidRequest(f"{name}: an image may have {MAX_PIXELS:,} pixels") from None
    except OSError, ValueError, SyntaxError, EOFError:
        raise InvalidRequest(f"{name}: it cannot be decoded as {', '.join(FORMATS[:-1])} or {FORMATS[-1]}") from None


def _get_reduction_factor(image: Image.Image) -> int:
    return max(1, math.isqrt(image.width * image.height // MIN_REDUCED_PIXELS))


class Lens:
    """A model's image processor in two halves, so that examples can be kept as bytes at the model's own size."""

    def __init__(self, processor: Callable[..., Any], channels: int) -> None:
        self._processor, self._mode = processor, "L" if channels == 1 else "RGB"
        self.is_resizing: bool = getattr(processor, "do_resize", True)
        """False if the processor only crops, so that the scale of an image matters."""
        black, white = (self._process(Image.new("RGB", (64, 64), (level,) * 3)) for level in (0, WHITE))
        self.shape = black.shape
        self._black = black.mean((1, 2), keepdim=True)
        self._step = (white.mean((1, 2), keepdim=True) - self._black) / WHITE

    def pixels(self, image: Image.Image) -> Tensor:
        """[channels, height, width] uint8, resized and cropped."""
        return ((self._process(image) - self._black) / self._step).round().clamp(0, WHITE).to(torch.uint8)

    def normalise(self, pixels: Tensor) -> Tensor:
        """[n, channels, height, width], from 0 to 255, as the network takes them."""
        return torch.addcmul(self._black.to(pixels.device), pixels.float(), self._step.to(pixels.device))

    def _process(self, image: Image.Image) -> Tensor:
        values: Tensor = self._processor(image.convert(self._mode), return_tensors="pt")["pixel_values"][0]
        return values
