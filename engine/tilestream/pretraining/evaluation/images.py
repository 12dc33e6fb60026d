"""Labelled tiles from image files. Each is decoded once, for all encoders and checkpoints, while memory allows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageMode, UnidentifiedImageError

from tilestream_kernels.crop import Filter

from ...cohorts.tables import is_frame, is_table
from ...core.arrays import Pixels
from ...core.devices import CPU
from ...core.errors import InputError, one_line
from ...core.prefetch import prefetch
from ...core.settings import as_list
from ...core.threads import core_count
from ...encoders.settings import Preprocessing
from ...encoders.tile_encoder import ImageToTile
from ...slides.reader import WHITE
from ...stain.vahadane import StainTarget, normalise_each, stain_target
from ...tiling.settings import TileSettings
from .image_lists import list_folder, list_table
from .settings import EvaluateConfig
from .sources import EncoderBatch, LeftOut, LoadedEncoder, Tile, TileSource, is_blank, pixel_digest

_KEPT_BYTES = 4 << 30
_LARGEST_SIDE = 8192
_MOST_THREADS = 16


class _Preparation(NamedTuple):
    """Encoders that agree on these take the same pixels."""

    size: int | None
    filter: Filter
    stain_target: StainTarget | None


class ImageSource(TileSource):
    def __init__(self, config: EvaluateConfig) -> None:
        super().__init__()
        given = as_list(config.tiles)
        source = given[0] if len(given) == 1 else None
        if is_frame(source) or (isinstance(source, Path) and is_table(source) and not source.is_dir()):
            listed = list(list_table(source, config, self.notes))
        elif isinstance(source, Path) and source.expanduser().is_dir():
            columns = "label", "slide_column", "patient_column", "site_column", "ignore_column"
            config.refuse("a folder of images has no columns", *columns)
            listed = list(list_folder(source.expanduser()))
        elif isinstance(source, Path) and not source.expanduser().exists():
            raise InputError(f"there is no {source}; check the path")
        else:
            raise InputError("give one folder of classes or one table of images, or give --annotations for slides")
        self.left_out += [each for each in listed if isinstance(each, LeftOut)]
        images = [each for each in listed if not isinstance(each, LeftOut)]
        self._tiles, self._paths = [tile for tile, _ in images], {tile.name: path for tile, path in images}
        self._kept: dict[str, Pixels] = {}

    def read(self, settings: TileSettings) -> list[Tile]:
        def check(_: int, tile: Tile) -> tuple[Tile, Pixels] | LeftOut:
            try:
                pixels = _decode(self._paths[tile.name])
            except InputError as error:
                return LeftOut(tile.name, "cannot be read", str(error), is_failure=True)
            return replace(tile, digest=pixel_digest(pixels), is_blank=is_blank(pixels)), pixels

        tiles, room, sides = [], _KEPT_BYTES, set[int]()
        for found in prefetch(check, self._tiles, _threads()):
            if isinstance(found, LeftOut):
                self.left_out.append(found)
                continue
            tile, pixels = found
            tiles.append(tile)
            sides.update(pixels.shape[:2])
            if (room := room - pixels.nbytes) >= 0:
                self._kept[tile.name] = pixels
        self.largest_side = max(sides, default=0)
        if len(sides) > 1:
            self.notes.append(
                f"The images' sides range from {min(sides):,} to {max(sides):,} px. An encoder that has an input size "
                "gets each image resized to that square, and any other encoder gets it as it is."
            )
        return tiles

    def batches(self, tiles: Sequence[Tile], encoders: Sequence[LoadedEncoder], size: int) -> Iterator[EncoderBatch]:
        takers = defaultdict[_Preparation, list[int]](list)
        for number, each in enumerate(encoders):
            takers[_preparation(each)].append(number)

        def prepare(_: int, start: int) -> list[EncoderBatch]:
            groups = defaultdict[tuple[_Preparation, torch.Size], dict[int, torch.Tensor]](dict)
            for row, tile in enumerate(tiles[start : start + size], start):
                pixels = self._pixels(tile)
                for preparation in takers:
                    image = _resized(pixels, preparation)
                    groups[preparation, image.shape][row] = image
            batches = []
            for (preparation, _shape), by_row in groups.items():
                images = torch.stack(list(by_row.values()))
                if preparation.stain_target:  # An image has no slide that the stains could be fitted on.
                    normalise_each(images, np.full((len(images), 3), WHITE, float), preparation.stain_target, CPU)
                batches.append(EncoderBatch(takers[preparation], list(by_row), images))
            return batches

        with closing(prefetch(prepare, range(0, len(tiles), size), _threads())) as prepared:
            for batches in prepared:
                yield from batches

    def _pixels(self, tile: Tile) -> Pixels:
        try:
            return self._kept[tile.name] if tile.name in self._kept else _decode(self._paths[tile.name])
        except InputError as error:
            raise InputError(f"{tile} can no longer be read ({error}); run the command again") from error


def _threads() -> int:
    return min(_MOST_THREADS, core_count() + 1)


def _preparation(loaded: LoadedEncoder) -> _Preparation:
    settings, encoder, target = loaded.tile_settings, loaded.encoder, None
    if settings.stain != "none":
        has_own = encoder.checkpoint if not settings.stain_target else None
        target = has_own.target if has_own else stain_target(settings.stain_target)
    return _Preparation(encoder.preprocessing.size, encoder.preprocessing.filter, target)


def _resized(pixels: Pixels, preparation: _Preparation) -> torch.Tensor:
    if preparation.size is None or pixels.shape[:2] == (preparation.size,) * 2:
        return torch.from_numpy(pixels)
    return ImageToTile(Preprocessing(preparation.size, preparation.filter))(Image.fromarray(pixels))


def _decode(path: Path) -> Pixels:
    try:
        if not path.is_file():  # Opening a pipe would block.
            raise ValueError("there is no such file")
        with Image.open(path) as image:
            if max(image.size) > _LARGEST_SIDE:
                raise ValueError(f"it is over {_LARGEST_SIDE:,} px a side; give --annotations if it is a slide")
            if ImageMode.getmode(image.mode).typestr not in ("|u1", "|b1"):
                raise ValueError("it has more than 8 bits a sample; convert it to 8-bit RGB")
            if image.mode == "RGB" and not image.has_transparency_data:
                return np.array(image)
            return ImageToTile(Preprocessing(None))(image).contiguous().numpy()
    except UnidentifiedImageError as error:
        raise InputError("it is not in a known image format") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(one_line(error)) from error
