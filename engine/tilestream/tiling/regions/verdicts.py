"""What `filter` decided of each tile, and what follows for the tiles of another grid."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...cohorts.ids import SlideIndex
from ...core.arrays import BoolArray, Indices
from ...core.atomic_writes import to_json, write_synced
from ...core.errors import InputError, SlideError, one_line
from .keep_list import tile_keys

FORMAT = 1
ROWS, INDEX = "tiles.npy", "tiles.json"
ROW = np.dtype([("x", "<i4"), ("y", "<i4"), ("score", "<f2"), ("keep", "?")])

# A tile that only grazes those that were scored has no verdict.
_LEAST_SCORED_SHARE = 0.1


@dataclass(frozen=True)
class Verdicts:
    """One slide's."""

    slide_id: str
    rows: NDArray[Any]
    """Of `ROW`."""
    side: float
    slide_size: tuple[int, int] | None
    was_fitted_on: bool
    """Whether the filter learnt from this slide's patient."""

    @property
    def coords(self) -> Indices:
        return np.column_stack([self.rows["x"], self.rows["y"]]).astype(np.int64)

    def to_bytes(self) -> bytes:
        """All that selection depends on."""
        return f"{self.side} {self.was_fitted_on}".encode() + self.coords.tobytes() + self.rows["keep"].tobytes()

    def judge(self, coords: Indices, side: float, slide_size: tuple[int, int] | None) -> tuple[BoolArray, BoolArray]:
        """Which of these tiles are kept, and which have a verdict at all."""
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
                raise SlideError(f"the filter's tiles of {self.slide_id} are others; import the run with --slides")
            others = np.flatnonzero(~known)
            kept_share, scored_share = self._shares(coords[others], side)
            known[others] = scored_share >= _LEAST_SCORED_SHARE
            kept[others] = known[others] & (2 * kept_share >= scored_share - 1e-9)
        return kept, known

    def _shares(self, coords: Indices, side: float) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Of each tile's area, how much the kept tiles cover, and how much all that were scored."""
        from scipy.spatial import KDTree

        own = self.coords
        ours, theirs = (KDTree(each, balanced_tree=False) for each in (own + self.side / 2, coords + side / 2))
        # A little short, or every neighbour that only touches would be a pair.
        pairs = theirs.sparse_distance_matrix(ours, (side + self.side) / 2 - 1e-3, np.inf, output_type="ndarray")
        first, second = coords[pairs["i"]], own[pairs["j"]]
        shares = (np.minimum(first + side, second + self.side) - np.maximum(first, second)).prod(axis=1) / side**2
        kept = shares * self.rows["keep"][pairs["j"]]
        of_kept, of_all = (np.bincount(pairs["i"], each, len(coords)).astype(float) for each in (kept, shares))
        return of_kept, of_all


class StoredVerdicts:
    """The folder that `filter` wrote. Its rows are mapped, so only the slides that are asked for are read."""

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

    def of(self, slide_id: str) -> Verdicts:
        if len(found := self._index.find(slide_id)) != 1:
            raise SlideError(
                f"{self.path} never scored {slide_id}; apply it with `tilestream filter RUN --model {self.path}` "
                "to a run that has the slide, or leave the slide out"
            )
        own = self._slides[found[0]]
        rows, size = np.asarray(self._rows[own["start"] : own["stop"]]), own["size"] and tuple(own["size"])
        return Verdicts(slide_id, rows, own["side"], size, own["fitted_on"])


def write_verdicts(folder: Path, slides: Iterable[Verdicts]) -> None:
    index, rows, stop = {}, [], 0
    for each in slides:
        start, stop = stop, stop + len(each.rows)
        index[each.slide_id] = {"start": start, "stop": stop, "side": each.side, "size": each.slide_size}
        index[each.slide_id]["fitted_on"] = each.was_fitted_on
        rows.append(each.rows)
    np.save(folder / ROWS, np.concatenate(rows))
    write_synced(folder / INDEX, to_json({"format": FORMAT, "slides": index}))
