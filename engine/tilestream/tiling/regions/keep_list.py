"""A table of the tiles to keep: slide_id, x, y and, if wanted, keep."""

from collections import defaultdict
from functools import cache

import numpy as np

from ...cohorts.ids import SLIDE_COLUMNS, SlideIndex, slide_name
from ...cohorts.settings import TableLike
from ...cohorts.tables import Table, read_table
from ...core.arrays import BoolArray, Indices
from ...core.errors import InputError
from ...core.parsing import parse_number

_ANSWERS = dict.fromkeys(["1", "1.0", "1,0", "true", "yes", "y"], True) | dict.fromkeys(
    ["0", "0.0", "0,0", "false", "no", "n"], False
)


class KeepList:
    def __init__(self, source: TableLike) -> None:
        table = read_table(source, SLIDE_COLUMNS)
        self.path = table.path
        coords = np.column_stack([_whole_numbers(table, axis) for axis in "xy"])
        answers = [_ANSWERS.get(cell.lower()) for cell in table.columns.get("keep", ["1"] * len(coords))]
        if odd := [row for row, answer in enumerate(answers) if answer is None]:
            raise InputError(f"{table.place('keep', odd)}: {table.columns['keep'][odd[0]]!r} is unclear; write 1 or 0")
        by_cell, rows = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
        for row, cell in enumerate(table.columns[table.first_of(SLIDE_COLUMNS) or ""]):
            by_cell[cell] += [row] if answers[row] else []
        for cell, own in by_cell.items():
            rows[slide_name(cell)] += own
        self._coords = {name: coords[own] for name, own in rows.items()}
        self._index = SlideIndex(self._coords)

    def coords(self, slide_id: str) -> Indices:
        found = [self._coords[name] for name in self._index.find(slide_id)]
        return np.unique(np.concatenate(found), axis=0) if found else np.empty((0, 2), np.int64)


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
