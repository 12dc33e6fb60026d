"""The HTML templates of the report, and its pictures as data URLs."""

import base64
import io
import math
from functools import cache
from numbers import Integral, Real
from pathlib import Path

from jinja2 import Environment, StrictUndefined, Template
from PIL import Image

from ...core.arrays import Pixels
from ...core.notation import counted

STYLE = Path(__file__).with_name("section.css").read_text("utf-8")
"""The CSS for sections inside an element of the class `tilestream`."""

_LONGEST_CELL, _JPEG_QUALITY = 400, 80


@cache
def load_template(path: Path) -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"shown": _format_cell, "counted": counted}
    return environment.from_string(path.read_text("utf-8"))


def data_url(source: Path | Pixels | bytes, most_pixels: int) -> str:
    """A chart stays a PNG. Any other picture becomes a JPEG whose sides are at most `most_pixels` long."""
    if isinstance(source, bytes):
        return _url("png", source)
    with Image.open(source) if isinstance(source, Path) else Image.fromarray(source) as image:
        if isinstance(source, Path) and image.format == "PNG" and image.mode == "RGBA":  # Matplotlib writes RGBA.
            return _url("png", source.read_bytes())
        image.thumbnail((most_pixels, most_pixels))
        image.save(data := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, optimize=True)
    return _url("jpeg", data.getvalue())


def _url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _format_cell(cell: object) -> str:
    if isinstance(cell, Integral):
        return f"{int(cell):,}"
    if not isinstance(cell, Real):
        text = "-" if cell is None else str(cell)
        return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"
    value = float(cell)
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
