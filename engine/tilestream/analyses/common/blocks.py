"""A section of the report, and the blocks that it is made of. All text is plain, and is escaped when it is rendered."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...core.arrays import Pixels
from ...runs.results.reader import Result
from .rendering import data_url, load_template

# Results store their notes as plain sentences, so the notes on leaks and confounders are known by their words.
_LEAK_OR_CONFOUNDER = re.compile(
    "may be too high|may be confounded|alone predict the|^The [a-z]+ differs by |was not checked"
)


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
    level: Literal["general", "note", "serious"] = "note"
    """The report's summary shows the serious ones and lists the notes. A general one is true of every such result."""
    brief: str = ""
    """What the summary says in place of the text, so that similar cautions of several sections share one line."""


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
    most_rows: int = 200
    """If there are more rows, the page says how many it leaves out."""


@dataclass(frozen=True, eq=False)
class Picture:
    image: Path | Pixels | bytes
    """A file, RGB pixels or the content of a PNG file."""
    caption: str = ""
    width: int = 720
    """Its largest width on the page, in CSS pixels. Pictures that follow each other share a row where they fit."""
    most_pixels: int = 1600
    """The largest side of a photograph when it is enlarged."""


@dataclass(frozen=True, eq=False)
class Tile:
    """The picture of one tile, which is shown with its slide, its position and a scale bar."""

    image: Path | Pixels
    place: tuple[str, int, int] | None
    """The slide's id and the tile's x and y, or None if an older result did not record them."""
    side_um: float | None
    note: str = ""
    most_pixels: int = 512

    @property
    def scale_bar(self) -> tuple[float, float] | None:
        """A round length in µm, and the fraction of the tile's side that it covers."""
        if not self.side_um:
            return None
        power = 10 ** math.floor(math.log10(self.side_um / 2))
        length = max(step * power for step in (1, 2, 5) if step * power <= self.side_um / 2)
        return length, length / self.side_um


@dataclass(frozen=True)
class Tiles:
    tiles: Sequence[Tile]
    caption: str = ""
    colour: Sequence[int] | None = None
    """An RGB swatch before the caption."""


@dataclass(frozen=True)
class Legend:
    """The RGB colours of the maps that follow, by name."""

    colours: Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Collapsed:
    """Blocks that are hidden until the reader clicks on the summary."""

    summary: str
    blocks: Sequence[Block]


Block = Heading | Text | Caution | Headline | TableBlock | Picture | Tiles | Legend | Collapsed


@dataclass(frozen=True)
class Section:
    title: str
    finding: str
    """What the result shows, in a sentence that claims no more than its statistics allow. The summary repeats it."""
    blocks: Sequence[Block]

    def all_blocks(self) -> list[Block]:
        """Its blocks in order, including those that are collapsed."""
        return list(_flattened(self.blocks))

    def to_html(self) -> str:
        """The pictures are included as data URLs. A damaged one raises `OSError`."""
        return self.render({each: data_url(each.image, each.most_pixels) for each, _ in self.pictures()})

    def pictures(self) -> Iterator[tuple[Picture | Tile, float]]:
        """Yields each picture with a rank. If a page gets too large, the highest ranks are left out first."""
        groups = [(self.blocks, 0), *((each.blocks, 1) for each in self.all_blocks() if isinstance(each, Collapsed))]
        for blocks, is_hidden in groups:
            series: list[Sequence[Picture | Tile]] = [each.tiles for each in blocks if isinstance(each, Tiles)]
            for pictures in [[each for each in blocks if isinstance(each, Picture)], *series]:
                # Every series loses the same fraction from its end, and keeps its first two pictures longest.
                yield from ((each, is_hidden + max(0, at - 1) / len(pictures)) for at, each in enumerate(pictures))

    def render(self, urls: Mapping[Picture | Tile, str]) -> str:
        """The HTML, which says how many pictures are not shown because they have no URL."""
        return load_template(Path(__file__).with_name("section.html")).render(section=self, urls=urls)


def _flattened(blocks: Sequence[Block]) -> Iterator[Block]:
    for block in blocks:
        yield block
        if isinstance(block, Collapsed):
            yield from _flattened(block.blocks)


def cautions(notes: Iterable[str]) -> list[Block]:
    """The notes that a result has stored. Those on leaks and confounders are serious."""
    return [Caution(note, "serious" if _LEAK_OR_CONFOUNDER.search(note) else "note") for note in notes]


def collapsed(summary: str, blocks: Sequence[Block]) -> list[Block]:
    """A collapsed block, unless there is nothing to put into it."""
    return [Collapsed(summary, blocks)] if blocks else []


def input_notes(result: Result) -> list[str]:
    """Sentences on the id columns and the label's values. Results of version 0.3.0 have none."""
    return [*result.facts.get("table_notes", ()), *result.facts.get("label_notes", ())]


def method_block(result: Result, *paragraphs: str) -> Collapsed:
    return Collapsed("Method and inputs", [*map(Text, (*paragraphs, *input_notes(result)))])
