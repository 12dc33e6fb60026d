"""The legend under a map: its colours, a scale bar and some lines of text."""

from collections.abc import Sequence
from importlib.metadata import distribution

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ....core.arrays import Pixels
from ....slides.reader import WHITE
from ..figures import shorten
from .scales import Classes, ColourScale, scale_colours

OPACITY = 0.65
"""How strongly a map's colours cover the grey slide."""

_WIDTH, _MARGIN, _LINE, _FONT_SIZE, _BAR_WIDTH, _SCALE_BAR_ROOM = 1200, 20, 42, 30, 360, 380
_TYPICAL_GREY, _MOST_CLASSES, _LONGEST_NAME = 170, 200, 40
# Pillow's own font has only ASCII, and importing matplotlib takes longer than drawing a map.
_FONT = str(distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"))


def draw_legend(
    scale: Classes | ColourScale, lines: Sequence[str] = (), width: int = 0, mpp: float | None = None
) -> Pixels:
    """The legend is at least `width` pixels wide. `mpp` is the size of the map's pixels, for the scale bar.

    Its text grows with its width, so that it can be read when the map is shown 500 pixels wide.
    """
    zoom = max(1, width / _WIDTH)
    sheet = _sheet(scale, lines, mpp and mpp * zoom)
    return np.asarray(sheet.resize((max(width, _WIDTH), round(sheet.height * zoom)), Image.Resampling.BICUBIC))


def as_on_maps(colours: Pixels) -> list[list[int]]:
    """How these RGB colours look on the grey tissue of a map."""
    return (OPACITY * colours + (1 - OPACITY) * _TYPICAL_GREY).astype(int).tolist()


def _sheet(scale: Classes | ColourScale, lines: Sequence[str], mpp: float | None) -> Image.Image:
    width, font = _WIDTH, ImageFont.truetype(_FONT, _FONT_SIZE)
    if isinstance(scale, Classes):
        key = _class_key(scale, font, width - 2 * _MARGIN - (_SCALE_BAR_ROOM if mpp else 0))
    else:
        key = _colour_bar(scale, font)
    lines = [part for line in lines for part in _wrapped(line, font, width - 2 * _MARGIN)]
    sheet, draw = _blank(width, 2 * _MARGIN + key.height + len(lines) * _LINE, font)
    sheet.paste(key, (_MARGIN, _MARGIN))
    if mpp:
        micrometres = 10 ** np.floor(np.log10(mpp * _WIDTH / 5))
        start = width - _MARGIN - micrometres / mpp
        draw.rectangle((start, _MARGIN + 14, width - _MARGIN, _MARGIN + 22), "black")
        length = f"{micrometres / 1000:g} mm  " if micrometres >= 1000 else f"{micrometres:g} µm  "
        draw.text((start, _MARGIN), length, "black", anchor="ra")
    for number, line in enumerate(lines):
        draw.text((_MARGIN, _MARGIN + key.height + number * _LINE), line, "black")
    return sheet


def _colour_bar(scale: ColourScale, font: ImageFont.FreeTypeFont) -> Image.Image:
    low, high = f"{scale.labels[0]}  ", f"  {scale.labels[1]}"
    left = round(font.getlength(low))
    key, draw = _blank(left + _BAR_WIDTH + round(font.getlength(high)), _LINE, font)
    key.paste(Image.fromarray(scale_colours(np.linspace(0, 1, _BAR_WIDTH)[None].repeat(_FONT_SIZE, 0))), (left, 2))
    draw.text((0, 0), low, "black")
    draw.text((left + _BAR_WIDTH, 0), high, "black")
    return key


def _class_key(classes: Classes, font: ImageFont.FreeTypeFont, width: int) -> Image.Image:
    names = [shorten(_printable(name), _LONGEST_NAME) for name in classes.names[:_MOST_CLASSES]]
    step = round(max(map(font.getlength, names), default=0)) + _LINE + _MARGIN
    columns, unnamed = max(1, width // step), len(classes.names) - len(names)
    rows = max(1, -(-len(names) // columns))
    key, draw = _blank(max(width, step), (rows + bool(unnamed)) * _LINE, font)
    colours = as_on_maps(classes.colours)
    for number, name in enumerate(names):
        left, top = number % columns * step, number // columns * _LINE
        draw.rectangle((left, top + 2, left + _FONT_SIZE, top + 2 + _FONT_SIZE), tuple(colours[number]))
        draw.text((left + _LINE, top), name, "black")
    if unnamed:
        draw.text((0, rows * _LINE), f"and {unnamed:,} more classes", "black")
    return key


def _wrapped(text: str, font: ImageFont.FreeTypeFont, width: int) -> list[str]:
    """Breaks at a space, or inside a word that is longer than a line."""
    lines, rest = [], _printable(text)
    while font.getlength(rest) > width:
        fits = next(count for count in range(len(rest)) if font.getlength(rest[: count + 1]) > width)
        end = rest.rfind(" ", 0, fits) + 1 or fits
        lines.append(rest[:end])
        rest = rest[end:]
    return [*lines, rest]


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def _blank(width: int, height: int, font: ImageFont.FreeTypeFont) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (width, height), (WHITE,) * 3)
    draw = ImageDraw.Draw(image)
    draw.font = font
    return image, draw
