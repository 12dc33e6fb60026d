"""Stored choices of tiles: a table of the tiles to keep, and the scores that `filter` gave."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...cohorts.ids import SLIDE_COLUMNS, SlideIndex, slide_name
from ...cohorts.settings import TableLike
from ...cohorts.tables import Table, read_table
from ...core.arrays import BoolArray, Indices
from ...core.atomic_writes import to_json, write_synced
from ...core.errors import InputError, SlideError, one_line
from ...core.parsing import parse_number

_KEEP_VALUES = dict.fromkeys(["1", "1.0", "1,0", "true", "yes", "y"], True) | dict.fromkeys(
    ["0", "0.0", "0,0", "false", "no", "n"], False
)

FORMAT = 1
ROWS, INDEX = "tiles.npy", "tiles.json"
ROW = np.dtype([("x", "<i4"), ("y", "<i4"), ("score", "<f2"), ("keep", "?")])

# A tile counts as scored only if scored tiles cover at least this fraction of it.
_LEAST_SCORED_FRACTION = 0.1


class KeepList:
    """A table with the columns slide_id, x, y and, optionally, keep."""

    def __init__(self, source: TableLike) -> None:
        table = read_table(source, SLIDE_COLUMNS)
        self.path = table.path
        coords = np.column_stack([_whole_numbers(table, axis) for axis in "xy"])
        answers = [_KEEP_VALUES.get(cell.lower()) for cell in table.columns.get("keep", ["1"] * len(coords))]
        if odd := [row for row, answer in enumerate(answers) if answer is None]:
            raise InputError(f"{table.place('keep', odd)}: {table.columns['keep'][odd[0]]!r} is unclear; write 1 or 0")
        by_cell, rows = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
        for row, cell in enumerate(table.columns[table.first_of(SLIDE_COLUMNS) or ""]):
            own = by_cell[cell]  # A slide is listed even if none of its tiles is kept.
            if answers[row]:
                own.append(row)
        for cell, own in by_cell.items():
            rows[slide_name(cell)] += own
        self._coords = {name: coords[own] for name, own in rows.items()}
        self._index = SlideIndex(self._coords)

    def coords(self, slide_id: str) -> Indices:
        """Return the slide's distinct tiles, sorted."""
        listed = self.rows(slide_id)
        return np.empty((0, 2), np.int64) if listed is None else np.unique(listed, axis=0)

    def rows(self, slide_id: str) -> Indices | None:
        """Return the slide's tiles in the table's order, or None if the table does not list the slide."""
        found = [self._coords[name] for name in self._index.find(slide_id)]
        return np.concatenate(found) if found else None

    def unused(self, slide_ids: Iterable[str]) -> list[str]:
        """Return the table's slides that are not among these."""
        return sorted(self._coords.keys() - {name for slide_id in slide_ids for name in self._index.find(slide_id)})


def is_listed(coords: Indices, listed: Indices) -> BoolArray:
    return np.isin(tile_keys(coords), tile_keys(listed))


def tile_keys(coords: Indices) -> Indices:
    return (coords[:, 0].astype(np.int64) << 32) + coords[:, 1]


def _whole_numbers(table: Table, key: str) -> Indices:
    if key not in table.columns:
        raise InputError(f"{table.path} has no {key!r} column; give each tile's top left as x and y, in level-0 pixels")
    numbers = np.array(list(map(cache(parse_number), table.columns[key])), float)
    if len(odd := np.flatnonzero((numbers != np.rint(numbers)) | (np.abs(numbers) >= 2**31))):
        cell = table.columns[key][odd[0]]
        raise InputError(f"{table.place(key, odd.tolist())}: {cell!r} is not a whole number; give level-0 pixels")
    return numbers.astype(np.int64)


@dataclass(frozen=True)
class TileScores:
    """The filter's score and decision for each tile of one slide."""

    slide_id: str
    rows: NDArray[Any]
    """An array with the dtype `ROW`."""
    side: float
    slide_size: tuple[int, int] | None
    was_fitted_on: bool
    """Whether the filter learnt from this slide's patient."""
    was_rejected: bool = False
    """Whether the filter left the slide out because the user had rejected it. It then has no rows."""

    @property
    def coords(self) -> Indices:
        return np.column_stack([self.rows["x"], self.rows["y"]]).astype(np.int64)

    def to_bytes(self) -> bytes:
        """Everything that the selection depends on, for hashing."""
        return f"{self.side} {self.was_fitted_on}".encode() + self.coords.tobytes() + self.rows["keep"].tobytes()

    def apply_to(self, coords: Indices, side: float, slide_size: tuple[int, int] | None) -> tuple[BoolArray, BoolArray]:
        """Which of these tiles are kept, and which were scored at all. The tiles may be on another grid."""
        if slide_size and self.slide_size and slide_size != self.slide_size:
            was, now = ("{} x {}".format(*size) for size in (self.slide_size, slide_size))
            raise SlideError(f"the filter scored a {was} px scan of {self.slide_id}, not {now}; apply it to this one")
        kept, known = np.zeros((2, len(coords)), bool)
        if not (len(coords) and len(self.rows)):
            return kept, known
        if abs(side - self.side) < 0.5:
            own, wanted = tile_keys(self.coords), tile_keys(coords)
            order = np.argsort(own)
            rows = order[np.searchsorted(own[order], wanted).clip(max=len(own) - 1)]
            kept, known = self.rows["keep"][rows], own[rows] == wanted
        if not known.all():
            if not (slide_size and self.slide_size):
                raise SlideError(
                    f"the filter scored another grid of {self.slide_id}, and the slide's size is unknown; "
                    f"import the run with --slides"
                )
            others = np.flatnonzero(~known)
            kept_fraction, scored_fraction = self._covered_fractions(coords[others], side)
            known[others] = scored_fraction >= _LEAST_SCORED_FRACTION
            kept[others] = known[others] & (2 * kept_fraction >= scored_fraction - 1e-9)
        return kept, known

    def _covered_fractions(self, coords: Indices, side: float) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The fraction of each tile that kept tiles cover, and the fraction that all scored tiles cover."""
        from scipy.spatial import KDTree

        own = self.coords
        ours, theirs = (KDTree(each, balanced_tree=False) for each in (own + self.side / 2, coords + side / 2))
        # The distance is a little short, so that tiles which only touch do not form a pair.
        pairs = theirs.sparse_distance_matrix(ours, (side + self.side) / 2 - 1e-3, np.inf, output_type="ndarray")
        first, second = coords[pairs["i"]], own[pairs["j"]]
        fractions = (np.minimum(first + side, second + self.side) - np.maximum(first, second)).prod(axis=1) / side**2
        kept = fractions * self.rows["keep"][pairs["j"]]
        of_kept, of_all = (np.bincount(pairs["i"], each, len(coords)).astype(float) for each in (kept, fractions))
        return of_kept, of_all


class StoredTileScores:
    """The folder that `filter` wrote. Its rows are memory-mapped, so only the slides that are asked for are read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / INDEX).is_file():
            raise InputError(f"{path} is not a result of `tilestream filter`; give --keep one, or a table")
        try:
            index, self._rows = json.loads((path / INDEX).read_bytes()), np.load(path / ROWS, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{path} is damaged ({one_line(error)}); run `tilestream filter` again") from error
        if index.get("format") != FORMAT:
            raise InputError(f"{path} has filter format {index.get('format')}, not {FORMAT}; upgrade tilestream")
        self._slides: dict[str, dict[str, Any]] = index["slides"]
        self._index = SlideIndex(self._slides)

    def of(self, slide_id: str) -> TileScores:
        if len(found := self._index.find(slide_id)) != 1:
            raise SlideError(
                f"{self.path} never scored {slide_id}; apply it with `tilestream filter RUN --model {self.path}` "
                "to a run that has the slide, or leave the slide out"
            )
        own = self._slides[found[0]]
        rows, size = np.asarray(self._rows[own["start"] : own["stop"]]), tuple(own["size"]) if own["size"] else None
        return TileScores(slide_id, rows, own["side"], size, own["fitted_on"], own.get("rejected", False))


def write_tile_scores(folder: Path, slides: Iterable[TileScores]) -> None:
    index, rows, stop = {}, [], 0
    for each in slides:
        start, stop = stop, stop + len(each.rows)
        index[each.slide_id] = {"start": start, "stop": stop, "side": each.side, "size": each.slide_size}
        index[each.slide_id] |= {"fitted_on": each.was_fitted_on, "rejected": each.was_rejected}
        rows.append(each.rows)
    np.save(folder / ROWS, np.concatenate(rows))
    write_synced(folder / INDEX, to_json({"format": FORMAT, "slides": index}))
