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

from ...cohorts.columns import canonical_value
from ...cohorts.id_columns import patient_column
from ...cohorts.ids import SITE_COLUMNS, Barcode, read_barcode
from ...cohorts.patients import PatientLinker
from ...cohorts.settings import TableLike
from ...cohorts.tables import Table, column_key, is_frame, is_missing, is_no_id, is_table, read_table
from ...core.arrays import Pixels
from ...core.devices import CPU
from ...core.errors import InputError, one_line
from ...core.prefetch import prefetch
from ...core.settings import as_list, flag
from ...core.threads import core_count
from ...encoders.settings import Preprocessing
from ...encoders.tile_encoder import ImageToTile
from ...runs.results.reader import MANIFEST
from ...slides.reader import WHITE
from ...stain.vahadane import StainTarget, normalise_each, stain_target
from ...tiling.settings import TileSettings
from .settings import EvaluateConfig
from .sources import EncoderBatch, LeftOut, LoadedEncoder, Tile, TileSource, is_blank, pixel_digest

IMAGE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".jp2", ".ppm", ".gif")

_PATH_COLUMNS = ("path", "image_path", "file_path", "filepath", "image", "file", "filename", "file_name")
_SLIDE_COLUMNS = ("slide_id", "slide", "slide_name", "slideid", "slidename", "slide_submitter_id", "wsi_id", "wsi")
_PARTS_OF_A_SPLIT = {"train", "training", "val", "valid", "validation", "test", "testing"}

Listed = LeftOut | tuple[Tile, Path]

_KEPT_BYTES = 4 << 30
_LARGEST_SIDE = 8192
_MOST_THREADS = 16


def list_folder(folder: Path) -> Iterator[Listed]:
    """An image's class is the subfolder that it is in, at any depth."""
    classes = [entry for entry in _entries(folder) if entry.is_dir()]
    if len(classes) < 2:
        raise InputError(
            f"{folder} needs a subfolder of images for each of at least two classes, but has {len(classes)}; "
            "sort the images into subfolders, or give --annotations if these are slides"
        )
    if len(parts := [entry for entry in classes if entry.name.casefold() in _PARTS_OF_A_SPLIT]) > 1:
        raise InputError(
            f"{parts[0]} is a part of a split, and not a class; give that folder itself, or a table of all the images"
        )
    for entry in _entries(folder):
        if entry not in classes:
            yield LeftOut(entry.name, "not in the subfolder of a class")
            continue
        files = list(_files(entry))
        if not files:
            yield LeftOut(entry.name, "an empty folder")
        for file in files:
            name = file.relative_to(folder)
            if file.suffix.lower() in IMAGE_EXTENSIONS:
                barcode = _barcode_in(*name.parts[1:])
                yield Tile(name.as_posix(), entry.name, barcode.patient_id, site=barcode.site), file
            else:
                yield LeftOut(name.as_posix(), "not an image file")


def list_table(source: TableLike, config: EvaluateConfig, notes: list[str]) -> Iterator[Listed]:
    """Adds to `notes` a sentence on the columns that were used."""
    table = read_table(source, _PATH_COLUMNS, "add a path column, with the path of each image")
    ignored = set(map(column_key, as_list(config.ignore_column)))

    def find(option: str, usual: tuple[str, ...]) -> str | None:
        named = getattr(config, option)
        if not named:
            return table.first_of(key for key in usual if key not in ignored)
        if column_key(named) not in table.columns and (option, named) != ("site_column", "barcode"):
            raise InputError(f"there is no column {named!r} in {table.path}; check {flag(option)}")
        return table.first_of([column_key(named)])

    path_key, label_key = table.first_of(_PATH_COLUMNS) or "", find("label", ("label", "class"))
    if not label_key:
        remedy = "name the column of classes with --label, or give --annotations if these are slides"
        raise InputError(f"{table.path} has no 'label' column; {remedy}")
    slide_key, site_key = find("slide_column", _SLIDE_COLUMNS), find("site_column", SITE_COLUMNS)
    patient_key = patient_column(table, find("patient_column", ()), ignored)
    used = {"classes": label_key, "patients": patient_key, "slides": slide_key, "sites": site_key}
    columns = ", ".join(f"{role} from {table.titles[key]!r}" for role, key in used.items() if key)
    notes.append(f"Columns of {table.path.name}: {columns}.")

    labels, sites = _values(table, label_key), _values(table, site_key)
    slides = ["" if is_no_id(cell) else cell for cell in table.columns[slide_key]] if slide_key else [""] * len(labels)
    patients = _patients(table, slide_key or path_key, patient_key, ignored)
    patient_of = {slide: patient for slide, patient in zip(slides, patients, strict=True) if slide and patient}
    has_patients, has_slides = any(patients), any(slides)
    for row, name in enumerate(table.columns[path_key]):
        barcode = _barcode_in(slides[row], *Path(name).parts)
        patient = patients[row] or patient_of.get(slides[row]) or barcode.patient_id
        if not name:
            yield LeftOut(f"row {table.lines[row]}", "no path")
        elif not labels[row]:
            yield LeftOut(name, "no label")
        elif not patient and (has_patients or (has_slides and not slides[row])):
            # It could come from any of the test patients.
            yield LeftOut(name, "its patient is unknown" if has_patients else "its slide is unknown")
        elif "://" in name:
            raise InputError(f"{table.place(path_key, [row])} is a URL; download the images, and list their paths")
        else:
            path = Path(name).expanduser()
            beside_table = table.path.parent / path
            path = path if path.exists() and not beside_table.exists() else beside_table
            yield Tile(name, labels[row], patient, slides[row], sites[row] or barcode.site), path


def _values(table: Table, key: str | None) -> list[str]:
    """A column's cells. Those that mean the same, such as 1 and 1.0, get the same spelling."""
    cells, spellings = table.columns[key] if key else [""] * len(table.lines), dict[str | float, str]()
    same = {cell: spellings.setdefault(canonical_value(cell), cell) for cell in dict.fromkeys(cells)}
    return ["" if is_missing(cell) else same[cell] for cell in cells]


def _patients(table: Table, slide_key: str, patient_key: str | None, ignored: set[str]) -> list[str]:
    linker = PatientLinker([(table, slide_key, patient_key)], ignored)
    patient_id = linker.resolve()[0]
    rows = (filter(None, [column.identifier(row) for column in linker.columns[0]]) for row in range(len(table.lines)))
    return [next((patient_id[found] for found in identifiers), "") for identifiers in rows]


def _barcode_in(*names: str) -> Barcode:
    return next((barcode for barcode in map(read_barcode, names) if barcode.patient_id), Barcode())


def _entries(folder: Path) -> list[Path]:
    """Hidden files are not images of the user's, and neither are results that were written into the folder."""
    try:
        visible = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
        return [entry for entry in visible if not (entry / MANIFEST).exists()]
    except OSError as error:
        raise InputError(f"cannot list {folder} ({one_line(error)}); check its permissions") from error


def _files(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) not in parents:  # A link may lead back up the tree.
        for entry in _entries(folder):
            yield from _files(entry, parents | {real}) if entry.is_dir() else [entry]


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
