"""What a section is made of. All text is plain: the page escapes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.arrays import Pixels
from ...runs.results.reader import Result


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
    """Headline numbers: each a value, and what it is."""

    items: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class TableBlock:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    """Floats are shown to three digits, and None and NaN as a dash."""
    caption: str = ""


@dataclass(frozen=True)
class Picture:
    image: Path | Pixels | str
    """A file, pixels, or a data URL."""
    caption: str = ""
    width: int = 720
    """The most it takes on the page, in CSS pixels. Pictures that follow each other share a row where they fit."""
    colour: Sequence[int] | None = None
    """An RGB swatch before the caption."""


@dataclass(frozen=True)
class Collapsed:
    """Shown on a click."""

    summary: str
    blocks: Sequence[Block]


Block = Heading | Text | Caution | Headline | TableBlock | Picture | Collapsed


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


def with_interval(value: float | None, interval: Sequence[float | None], digits: int = 2) -> str:
    """As "0.81 (0.72 to 0.90)"."""
    if value is None:
        return "-"
    return f"{value:z.{digits}f}" + (
        "" if None in interval else " ({:z.{n}f} to {:z.{n}f})".format(*interval, n=digits)
    )


def input_notes(result: Result) -> list[str]:
    """Sentences on the id columns and the label's values. Results of version 0.3.0 have none."""
    return [*result.facts.get("table_notes", ()), *result.facts.get("label_notes", ())]
