"""Reads the tile lists and features of Trident, CLAM and STAMP."""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ...cohorts.ids import SlideIndex
from ...core import limits
from ...core.arrays import Indices, all_finite
from ...core.errors import InputError, SlideError, one_line
from ...slides.files import without_extension

OUR_ATTRIBUTE = "tilestream"
"""The attribute in which our exports store, as JSON, what the other tool's fields cannot hold."""

OUR_SIZE = "tilestream_size"
"""The attribute with the size of tiles that we exported to CLAM. Their `patch_size` is the side at level 0."""

_FEATURES = ("features", "feats", "patch_embeddings")
_HISTORIC_STAMP_PX, _HISTORIC_STAMP_UM = 224, 256.0
_BLOCK_VALUES = 1 << 22


@dataclass(frozen=True)
class ToolTiles:
    """The tile positions in one of another tool's files, and what the file says about them."""

    path: Path
    tool: str
    coords: NDArray[Any]
    side: float | None
    """The tiles' side, in the unit of `coords`."""
    size: int | None
    in_microns: bool = False
    """STAMP uses micrometres, and the other tools use level-0 pixels."""
    nominal_mpp: float | None = None
    """The pixel size of level 0, estimated from Trident's magnification."""
    encoder: str = "unknown"
    known: dict[str, Any] = field(default_factory=dict)
    is_side_guessed: bool = False

    def in_pixels(self, slide_mpp: float) -> tuple[Indices, float]:
        """Coordinates and the tiles' side, in level-0 pixels."""
        scale = 1 / slide_mpp if self.in_microns else 1
        side = self.side or self.size or 256
        return np.rint(self.coords.astype(np.float64) * scale).astype(np.int64), round(side * scale, 3)


class ToolFolder:
    """A tool's output folder, which has one HDF5 file for each slide, at any depth."""

    def __init__(self, path: Path, with_features: bool) -> None:
        if not path.exists():
            raise InputError(f"there is no {path}; check the path")
        by_folder = defaultdict(list)
        for file in sorted(path.rglob("*.h5")) if path.is_dir() else [path]:
            if not file.name.startswith("."):
                by_folder[file.parent].append(file)
        patches = {folder: files for folder, files in by_folder.items() if folder.name == "patches"}
        tiles = {
            folder: files
            for folder, files in by_folder.items()
            if folder not in patches and (folder == path or not folder.name.startswith("slide_features"))
        }
        self.path, self.files = path, dict[str, Path]()
        chosen = patches if patches and not with_features else tiles
        for file in chain.from_iterable(chosen.values()):
            name = _slide_id(file)
            first = self.files.setdefault(name, file)
            if first != file:
                raise InputError(f"{first} and {file} are both of slide {name}; give the folder of one")
        if not self.files:
            has_tensors = path.is_dir() and any(path.rglob("*.pt"))
            remedy = (
                "CLAM's .pt files lack coordinates, so give its h5_files"
                if has_tensors
                else "give the tool's output folder"
            )
            wanted = "feature files" if with_features else "files"
            raise InputError(f"{path} holds no .h5 {wanted}; {remedy}")
        self._index = SlideIndex(self.files)

    def tiles(self, path: Path) -> ToolTiles:
        """A slide with too few tiles to show their side takes the side of the others."""
        tiles = read_tiles(path)
        return tiles if tiles.side else replace(tiles, side=self._usual_side)

    @cached_property
    def _usual_side(self) -> float | None:
        sides = Counter[float]()
        for path in islice(self.files.values(), 50):
            with suppress(SlideError):  # The error is reported with its own slide.
                sides.update(filter(None, [read_tiles(path).side]))
        return sides.most_common(1)[0][0] if sides else None

    def find(self, slide_id: str) -> Path:
        found = self._index.find(slide_id)
        if len(found) != 1:
            raise SlideError(f"{self.path} has {len(found)} tile lists for it; give it one, or leave the slide out")
        return self.files[found[0]]


def read_tiles(path: Path) -> ToolTiles:
    try:
        with h5py.File(path, locking=False) as file:
            if "coords" not in file:
                raise SlideError(f"{path} has no dataset 'coords'; give tile features, not slide features")
            limits.LISTED_TILES.check(_numbers(file, "coords").size // 2, path)
            coords = np.asarray(file["coords"][()])
            if coords.size and (coords.ndim != 2 or coords.shape[1] != 2 or not (np.abs(coords) < 2**31).all()):
                raise SlideError(f"the coords in {path} are not rows of x and y; extract the slide again")
            tiles = _describe(path, file, coords.reshape(-1, 2))
            return replace(tiles, known=tiles.known | json.loads(file.attrs.get(OUR_ATTRIBUTE, "{}")))
    except SlideError:
        raise
    except (OSError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise _unreadable(path, error) from error


def read_features(tiles: ToolTiles) -> NDArray[np.float16]:
    path = tiles.path
    try:
        with h5py.File(path, locking=False) as file:
            features = next((_numbers(file, name) for name in _FEATURES if name in file), None)
            if features is None:
                raise SlideError(f"{path} holds no features; give the folder of feature files")
            if len(tiles.coords) and (features.ndim != 2 or len(features) != len(tiles.coords)):
                raise SlideError(
                    f"{path} has features {list(features.shape)} for {len(tiles.coords)} coords; give tile features"
                )
            limits.FEATURE_VALUES.check(features.size, path)
            return _as_half(path, features)
    except (OSError, TypeError) as error:
        raise _unreadable(path, error) from error


def _numbers(file: h5py.File, name: str) -> h5py.Dataset:
    dataset = file[name]
    if not isinstance(dataset, h5py.Dataset) or dataset.dtype.kind not in "fiub" or not dataset.shape:
        raise TypeError(f"{name!r} is not an array of numbers")
    return dataset


def _as_half(path: Path, features: h5py.Dataset) -> NDArray[np.float16]:
    """Convert in blocks of whole chunks, so that memory stays low and no chunk is decompressed twice."""
    half, chunk_rows = np.empty(features.shape, np.float16), (features.chunks or (1,))[0]
    step = chunk_rows * max(1, _BLOCK_VALUES // (chunk_rows * max(1, half[:1].size)))
    for start in range(0, len(half) if half.size else 0, step):
        with np.errstate(over="ignore"):
            half[start : start + step] = features[start : start + step]
        if not all_finite(half[start : start + step]):
            row = start + np.flatnonzero(~np.isfinite(half[start : start + step]).all(axis=-1))[0]
            raise SlideError(f"{path}, feature row {row} is not finite in float16; extract the slide again")
    return half


def _describe(path: Path, file: h5py.File, coords: NDArray[Any]) -> ToolTiles:
    on_coords, on_file = dict(file["coords"].attrs), file.attrs
    if "feats" in file or "tile_size_um" in on_file or "unit" in on_file:
        name = _text(on_file.get("extractor", "unknown"))
        if "tile_size_um" in on_file or _text(on_file.get("unit", "")) == "um":
            side = float(on_file["tile_size_um" if "tile_size_um" in on_file else "tile_size"])
            return ToolTiles(path, "stamp", coords, side, int(on_file.get("tile_size_px", 224)), True, encoder=name)
        if round(on_file.get("tile_size", _commonest_step(coords) or 0)) != _HISTORIC_STAMP_PX:
            raise SlideError(f"{path} does not say what unit its coords are in; extract it with STAMP 2")
        microns = coords * (_HISTORIC_STAMP_UM / _HISTORIC_STAMP_PX)
        return ToolTiles(path, "stamp", microns, _HISTORIC_STAMP_UM, _HISTORIC_STAMP_PX, True, encoder=name)

    if "level0_magnification" in on_coords:
        size, magnification = int(on_coords["patch_size"]), float(on_coords["level0_magnification"])
        side = on_coords.get("patch_size_level0") or size * magnification // on_coords["target_magnification"]
        name = _text(file["features"].attrs.get("encoder", "unknown")) if "features" in file else "unknown"
        known = {"width": on_coords.get("level0_width"), "height": on_coords.get("level0_height")}
        file_size = {key: int(value) for key, value in known.items() if value}
        return ToolTiles(path, "trident", coords, float(side), size, False, 10 / magnification, name, file_size)

    # CLAM keeps the tiles' size only in its patch files.
    patches = path.parent.parent / "patches" / path.name
    if "patch_size" not in on_coords and patches != path and patches.exists():
        with h5py.File(patches, locking=False) as other:
            on_coords = dict(other["coords"].attrs)
    if "patch_size" not in on_coords:
        return ToolTiles(path, "clam", coords, _commonest_step(coords), None, is_side_guessed=True)
    size, downsample = int(on_coords["patch_size"]), np.mean(on_coords.get("downsample", 1))
    return ToolTiles(path, "clam", coords, float(size * round(downsample)), int(on_coords.get(OUR_SIZE, size)))


def _slide_id(file: Path) -> str:
    return without_extension(file.stem.removesuffix("_patches") if file.parent.name == "patches" else file.stem)


def _commonest_step(coords: NDArray[Any]) -> float | None:
    """Return the commonest distance between neighbours in a row or a column, or None if there are too few."""
    steps = []
    for along in (0, 1):
        moves = np.diff(coords[np.lexsort((coords[:, along], coords[:, 1 - along]))].astype(np.float64), axis=0)
        steps.append(moves[(moves[:, 1 - along] == 0) & (moves[:, along] > 0), along])
    values, counts = np.unique(np.concatenate(steps), return_counts=True)
    return float(values[counts.argmax()]) if len(values) and counts.max() > 1 else None


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _unreadable(path: Path, error: Exception) -> SlideError:
    return SlideError(f"cannot read {path} ({one_line(error)[:100]}); copy it again")
