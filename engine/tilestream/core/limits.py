"""The largest inputs that are accepted, each well above real files. docs/slides.md lists them."""

from dataclasses import dataclass

from .errors import InputError, SlideError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    remedy: str
    error: type[InputError] = SlideError

    def check(self, count: int, subject: object) -> None:
        """Call it on what a header claims or a quick pass counts, before allocating for it."""
        if count > self.most:
            raise self.refusal(subject)

    def refusal(self, subject: object) -> InputError:
        return self.error(f"{subject} is over the limit of {self.most:,} {self.unit}; {self.remedy}")


_CROP = "check that the file is not damaged, or crop it"
_TILE = "convert it to a tiled TIFF"
_ONE_PYRAMID = "save one plane as a pyramid of its own"

SLIDE_SIDE = Limit(4_000_000, "px a side", _CROP)
SLIDE_PIXELS = Limit(10**12, "pixels", _CROP)
LEVELS = Limit(64, "levels", "save it with fewer")
SOURCE_TILE_SIDE = Limit(8192, "px a side", "save the slide with smaller tiles")
SOURCE_TILES = Limit(1 << 24, "source tiles a level", "save it with larger tiles")
TIFF_DIRECTORIES = Limit(10_000, "TIFF directories", _ONE_PYRAMID)
TIFF_VALUES = Limit(1 << 26, "numbers in its TIFF tags", _ONE_PYRAMID)
TIFF_TEXT = Limit(1 << 30, "bytes of text and profiles in its TIFF tags", _ONE_PYRAMID)
ZARR_IMAGES = Limit(10_000, "images", _ONE_PYRAMID)
FLAT_SIDE = Limit(500_000, "px a side without tiles", _TILE)
FLAT_PIXELS = Limit(5 * 10**10, "pixels without tiles", _TILE)
WHOLE_PIXELS = Limit(1 << 29, "pixels decoded at once", _TILE)

SPAN = Limit(16_384, "stored pixels", "lower --size or --mpp")
TILES = Limit(20_000_000, "tiles a slide", "raise --size or --mpp, or lower --overlap")

# Pillow opens nothing larger.
MASK_PICTURE_PIXELS = Limit(178_956_970, "pixels", "save the mask smaller")
MASK_TIFF_SAMPLES = Limit(1 << 29, "samples", "save the mask smaller, or as a pyramid")

_FEWER_OUTLINES = "export it without detections, or simplify its outlines"
ANNOTATION_BYTES = Limit(1 << 29, "bytes", _FEWER_OUTLINES)
ANNOTATION_VERTICES = Limit(20_000_000, "vertices", _FEWER_OUTLINES)
ANNOTATION_CROSSINGS = Limit(20_000, "self-crossings", "draw it again")
CLASS_DEPTH = Limit(100, "nested classes", "flatten its classes")

_TRIM = "keep only the rows and columns that are needed"
TABLE_BYTES = Limit(1 << 30, "bytes", _TRIM, InputError)
TABLE_ROWS = Limit(20_000_000, "rows", _TRIM, InputError)
TABLE_COLUMNS = Limit(100_000, "columns", _TRIM, InputError)
TABLE_CELLS = Limit(100_000_000, "cells", _TRIM, InputError)
RNA_SAMPLES = Limit(12_000, "patients with RNA", "keep fewer with --where", InputError)
WORKBOOK_BYTES = Limit(1 << 29, "bytes once unpacked", "save the sheet as CSV", InputError)
WORKBOOK_CELLS = Limit(10_000_000, "cells, merged ones included", "save the sheet as CSV", InputError)

_FEWER_TILES = "check that the file is not damaged, or extract the slide with larger tiles"
LISTED_TILES = Limit(TILES.most, TILES.unit, _FEWER_TILES)
FEATURE_VALUES = Limit(1 << 32, "feature values", _FEWER_TILES)
