"""`tile_map`, which makes a map from the user's own values or from those that a run or a result has stored."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ..cohorts.settings import SlideInputs
from ..core.arrays import Floats, Indices
from ..core.errors import InputError
from ..core.settings import StrPath, errors_name_keywords
from ..runs.pixels import RunPixels
from ..runs.results.reader import Result, kind_of
from ..runs.run import Run, open_run
from ..tiling.regions.tile_lists import StoredTileScores, tile_keys
from .common.maps.scales import Classes, ColourScale
from .common.maps.tile_map import TileMap

_KINDS = ("cluster", "filter", "heatmap", "predict")
_MOST_NUMBERED_CLASSES = 100
_FRACTIONS = (0.0, 1.0)


@dataclass(frozen=True)
class _Column:
    values: Any
    limits: tuple[float, float] | None = None


def tile_map(
    run: Run | StrPath,
    slide_id: str,
    values: ArrayLike | StrPath,
    *,
    column: str | None = None,
    name: str | None = None,
    classes: Sequence[Any] | None = None,
    limits: tuple[float, float] | None = None,
    slides: SlideInputs | None = None,
) -> TileMap:
    """Make a map of a value for each tile. A notebook shows it, and `save` writes a picture or GeoJSON for QuPath.

    Args:
        run: A run, its folder, or a view from `select`.
        slide_id: The slide to draw.
        values: A value for each row of `run.coords(slide_id)`, or "focus", or a result of `cluster`, `filter`,
            `heatmap` or `predict`. Text, booleans, pandas categories and up to 100 different integers are classes,
            and other numbers get a colour scale. A tile whose value is None, NaN or infinite is left out.
        column: Which of a result's values to draw, such as "keep" for a filter.
        name: What the values are called in the legend and in QuPath.
        classes: All possible classes, in order. This gives a class the same colour on every slide.
        limits: The numbers at the two ends of the colour scale. By default they are the lowest and highest values.
        slides: Where the run's slides are now, if they were moved.
    """
    with errors_name_keywords():
        if classes is not None and limits is not None:
            raise InputError("--classes is for classes and --limits is for numbers; give only one of them")
        run = run if isinstance(run, Run) else open_run(run)
        coords = run.coords(slide_id)
        if isinstance(values, str | os.PathLike):
            column, stored = _stored_column(run, slide_id, values, column)
            series, limits = stored.values, limits or (stored.limits if classes is None else None)
        elif column is not None:
            raise InputError("--column chooses among the values of a result; leave it out, or give --name")
        else:
            series = _as_series(values, len(coords), slide_id)
        name = str(next(each for each in (name, column, series.name, "value") if each is not None))
        return _map_of(RunPixels(run, slides), slide_id, series, name, classes, limits)


def result_map(pixels: RunPixels, slide_id: str, result: Result, column: str | None = None) -> TileMap:
    """Like `tile_map`, for a result that the caller has checked against the run. That check reads every record."""
    column, stored = _aligned_column(pixels.run.coords(slide_id), *_result_columns(result, slide_id), column)
    return _map_of(pixels, slide_id, stored.values, column, None, stored.limits)


def _map_of(
    pixels: RunPixels,
    slide_id: str,
    series: pd.Series,
    name: str,
    classes: Sequence[Any] | None,
    limits: tuple[float, float] | None,
) -> TileMap:
    coords = pixels.run.coords(slide_id)
    scale: Classes | ColourScale
    if classes is not None or (limits is None and _holds_classes(series)):
        numbers, scale = _number_classes(series, classes)
    else:
        numbers, scale = _scale_numbers(series, limits)
    known = np.isfinite(numbers)
    caption = [f"{slide_id}: {name}"]
    if not known.all():
        caption.append(f"Tiles without a value have no colour: {np.count_nonzero(~known):,} of {len(known):,}")
    shown = numbers[known].astype(np.int64) if isinstance(scale, Classes) else numbers[known]
    return TileMap(pixels, slide_id, coords[known], shown, scale, caption, {name: numbers[known]})


def _as_series(values: Any, count: int, slide_id: str) -> pd.Series:
    if hasattr(values, "detach"):  # A tensor may be on a GPU, and NumPy has no bfloat16.
        values = (values.detach().double() if values.is_floating_point() else values).cpu().numpy()
    if np.shape(values) == (count, 1):
        values = np.asarray(values)[:, 0]
    if np.shape(values) != (count,):
        raise InputError(
            f"{slide_id} has {count:,} tiles, but the values have the shape {list(np.shape(values))}; "
            "give one value for each row of `run.coords(slide_id)`"
        )
    if isinstance(values, list | tuple):
        # Otherwise a None would turn integers into floats, and each scalar tensor would be a class of its own.
        values = np.array([each.item() if hasattr(each, "item") else each for each in values], object)
    return pd.Series(values)


def _holds_classes(series: pd.Series) -> bool:
    if (kind := pd.api.types.infer_dtype(series)) == "integer":
        return bool(series.nunique() <= _MOST_NUMBERED_CLASSES)
    return kind not in ("floating", "mixed-integer-float", "decimal")


def _number_classes(series: pd.Series, classes: Sequence[Any] | None) -> tuple[Floats, Classes]:
    """Each tile's position among the classes, or NaN."""
    if classes is None:
        classes = [False, True] if pd.api.types.infer_dtype(series) == "boolean" else pd.Categorical(series).categories
    positions = {each: number for number, each in enumerate(dict.fromkeys(classes))}
    numbers = np.array([positions.get(each, np.nan) for each in series.tolist()], np.float64)
    if len(unlisted := series[np.isnan(numbers) & series.notna().to_numpy()]):
        raise InputError(f"a tile has the value {unlisted.tolist()[0]!r}; add it to --classes")
    return numbers, Classes(list(map(str, positions)))


def _scale_numbers(series: pd.Series, limits: tuple[float, float] | None) -> tuple[Floats, ColourScale]:
    try:
        numbers = series.astype("Float64").to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError("--limits is for numbers, but the values are not numbers; leave it out") from error
    if limits is None:
        finite = numbers[np.isfinite(numbers)]
        return numbers, ColourScale(*((finite.min(), finite.max()) if len(finite) else _FRACTIONS))
    ends = np.asarray(limits)
    if not (ends.shape == (2,) and ends.dtype.kind in "iuf" and np.isfinite(ends).all() and ends[0] < ends[1]):
        raise InputError(f"--limits must be a lower and a higher number, not {limits!r}")
    return numbers, ColourScale(*ends.tolist())


def _stored_column(run: Run, slide_id: str, source: StrPath, column: str | None) -> tuple[str, _Column]:
    """The column's name, and its values in the order of the run's tiles. The first column is the default."""
    coords = run.coords(slide_id)
    if source == "focus":
        stored_coords, columns = coords, {"focus": _Column(run.focus(slide_id), _FRACTIONS)}
    elif (kind := kind_of(Path(source))) in _KINDS:
        stored_coords, columns = _result_columns(Result(Path(source), kind, run=run), slide_id)
    else:
        raise InputError(
            f"{os.fspath(source)} has no value for each tile; "
            "give an array, 'focus', or a result of `cluster`, `filter`, `heatmap` or `predict`"
        )
    return _aligned_column(coords, stored_coords, columns, column)


def _aligned_column(
    coords: Indices, stored_coords: Indices, columns: dict[str, _Column], column: str | None
) -> tuple[str, _Column]:
    column = column or next(iter(columns))
    if column not in columns:
        raise InputError(f"there is no column {column!r}; give --column one of {', '.join(list(columns)[:5])}")
    by_tile = pd.Series(columns[column].values, tile_keys(stored_coords))
    by_tile = by_tile[~by_tile.index.duplicated()]
    return column, _Column(by_tile.reindex(tile_keys(coords)), columns[column].limits)


def _result_columns(result: Result, slide_id: str) -> tuple[Indices, dict[str, _Column]]:
    if result.kind == "filter":
        scores = StoredTileScores(result.path).of(slide_id)
        kept = pd.Categorical.from_codes(scores.rows["keep"].astype(int), ["dropped", "kept"])
        return scores.coords, {"score": _Column(scores.rows["score"].astype(float), _FRACTIONS), "keep": _Column(kept)}
    file = result.path / (f"tiles/{slide_id}.npz" if result.kind == "cluster" else f"maps/{slide_id}.csv")
    if not file.is_file():
        raise InputError(f"{result.path} has no values for {slide_id}; run `tilestream {result.kind}` on that slide")
    if result.kind == "cluster":
        with np.load(file) as stored:
            coords, labels, posteriors = stored["coords"], stored["clusters"], stored["posteriors"].astype(np.float32)
        columns = {f"cluster_{number}": _Column(each, _FRACTIONS) for number, each in enumerate(posteriors.T)}
        return coords, {"cluster": _Column(pd.Categorical.from_codes(labels, range(len(columns))))} | columns
    table = pd.read_csv(file)
    values: dict[str, NDArray[np.float64]] = {name: table[name].to_numpy(float) for name in table.columns[2:]}
    ranks = {"percentile": _Column(values.pop("percentile"), (0, 100))} if "percentile" in values else {}
    return table[["x", "y"]].to_numpy(), ranks | {name: _Column(each) for name, each in values.items()}
