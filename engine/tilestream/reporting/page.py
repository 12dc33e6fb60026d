"""Sections as HTML, with their pictures inside it."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from importlib.metadata import version
from importlib.resources import files
from numbers import Integral, Real
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from PIL import Image

from ..analyses.common.blocks import Block, Collapsed, Picture, Section

MARK = b'<meta name="generator" content="tilestream">'

# Enough for a sharp screen, and for a closer look.
_PIXELS_PER_CSS_PIXEL = 2


def render_page(title: str, note: str | None, sections: Sequence[Section]) -> bytes:
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"shown": _shown}
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    sections = list(map(with_pictures_read, sections))
    page = template.render(title=title, note=note, sections=sections, version=version("tilestream"), today=date.today())
    return page.encode(errors="backslashreplace")


def with_pictures_read(section: Section) -> Section:
    """Each picture's `image` becomes its data URL. Raises `OSError` for one that is damaged."""

    def read(block: Block) -> Block:
        if isinstance(block, Collapsed):
            return replace(block, blocks=list(map(read, block.blocks)))
        return replace(block, image=_data_url(block)) if isinstance(block, Picture) else block

    return replace(section, blocks=list(map(read, section.blocks)))


def _shown(cell: object) -> str:
    if isinstance(cell, Integral):
        return f"{int(cell):,}"
    if isinstance(cell, Real):
        return "-" if math.isnan(cell) else f"{float(cell):,.0f}" if abs(float(cell)) >= 100 else f"{float(cell):.3g}"
    return "-" if cell is None else str(cell)


def _data_url(picture: Picture) -> str:
    if isinstance(source := picture.image, str):
        return source
    with Image.open(source) if isinstance(source, Path) else Image.fromarray(source) as image:
        kind, data = image.format or "JPEG", io.BytesIO()
        widest = _PIXELS_PER_CSS_PIXEL * picture.width
        if isinstance(source, Path) and (kind == "PNG" or image.width <= widest):
            data.write(source.read_bytes())
        else:
            image.thumbnail((widest, image.height))
            image.save(data, kind, quality=85)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data.getvalue()).decode()}"
