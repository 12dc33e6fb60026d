"""A section of the report, the blocks that it is made of, and its HTML. All text is plain, and is escaped here."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from pathlib import Path

from jinja2 import Environment, StrictUndefined, Template
from PIL import Image

from ...core.arrays import Pixels
from ...runs.results.reader import Result

STYLE = Path(__file__).with_name("section.css").read_text("utf-8")
"""The CSS for sections inside an element of the class `tilestream`."""

# This is enough for a high-resolution screen, and for a closer look.
_PIXELS_PER_CSS_PIXEL = 2


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Caution:
    """Something that limits what the reader may conclude."""

    text: str


@dataclass(frozen=True)
class Headline:
    """The main numbers of a section, as pairs of a value and its name."""

    items: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class TableBlock:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    """Floats are shown to three digits, and None and NaN as a dash."""
    caption: str = ""


@dataclass(frozen=True)
class Picture:
    image: Path | Pixels
    caption: str = ""
    width: int = 720
    """Its largest width on the page, in CSS pixels. Pictures that follow each other share a row where they fit."""
    colour: Sequence[int] | None = None
    """An RGB swatch before the caption."""


@dataclass(frozen=True)
class Collapsed:
    """Blocks that are hidden until the reader clicks on the summary."""

    summary: str
    blocks: Sequence[Block]


Block = Heading | Text | Caution | Headline | TableBlock | Picture | Collapsed


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]

    def to_html(self) -> str:
        """The pictures are included as data URLs. A damaged one raises `OSError`."""
        return load_template(Path(__file__).with_name("section.html")).render(section=self)


def with_interval(value: float | None, interval: Sequence[float | None], digits: int = 2) -> str:
    """Format an estimate as "0.81 (0.72 to 0.90)"."""
    if value is None:
        return "-"
    low, high = interval
    if low is None or high is None:
        return f"{value:z.{digits}f}"
    return f"{value:z.{digits}f} ({low:z.{digits}f} to {high:z.{digits}f})"


def input_notes(result: Result) -> list[str]:
    """Sentences on the id columns and the label's values. Results of version 0.3.0 have none."""
    return [*result.facts.get("table_notes", ()), *result.facts.get("label_notes", ())]


@cache
def load_template(path: Path) -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"shown": _format_cell, "data_url": _data_url}
    return environment.from_string(path.read_text("utf-8"))


def _format_cell(cell: object) -> str:
    if isinstance(cell, Integral):
        return f"{int(cell):,}"
    if not isinstance(cell, Real):
        return "-" if cell is None else str(cell)
    value = float(cell)
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _data_url(picture: Picture) -> str:
    source = picture.image
    with Image.open(source) if isinstance(source, Path) else Image.fromarray(source) as image:
        kind, data = image.format or "JPEG", io.BytesIO()
        widest = _PIXELS_PER_CSS_PIXEL * picture.width
        if isinstance(source, Path) and (kind == "PNG" or image.width <= widest):
            data.write(source.read_bytes())
        else:
            image.thumbnail((widest, image.height))
            image.save(data, kind, quality=85)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data.getvalue()).decode()}"
