"""Results that have clusters of their own: what the clusters are called, their tiles, and which ones overlap.

Each fit numbers its clusters from 0, so the same number means different tissue in two fits. A page therefore gives
each fit its own prefix. That of the first `cluster` result is empty, and that of the first survival model is "S".
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, count, islice, product
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ...core.arrays import Indices
from ...runs.copies import content_of
from ...runs.results.reader import Result
from .blocks import Section, Tile, Tiles
from .figures import is_blank, read_sheet
from .result import AnalysisResult

if TYPE_CHECKING:
    import pandas as pd

BEST_TILES = "best_tiles.csv"

_LETTERS = "BCDEFGHJKLMNPQRTUVWXYZ"  # S is for survival, and I and O look like digits.
_SAMPLED_SLIDES, _SAMPLED_TILES = 300, 100
_TILES_IN_A_ROW, _MOST_FULL_ROWS = 8, 20


class ResultWithClusters(AnalysisResult):
    """A result that has `atlas/N.jpg`, with the typical tiles of each cluster of its model."""

    _model_file: ClassVar[str]
    _first_prefix: ClassVar[str]

    @abstractmethod
    def _sample(self) -> pd.DataFrame | None:
        """The table that `sample_tiles` gives for its clusters, if the result has what that needs."""

    def section(self) -> Section:
        return self.section_among([self])

    @abstractmethod
    def section_among(self, results: Sequence[Result]) -> Section:
        """Its part of a report that shows all these results, in this order."""

    def _prefix(self, results: Sequence[Result]) -> str:
        """What precedes the numbers of its clusters on a page of these results. One model has one prefix."""
        models = dict.fromkeys(each._model for each in results if isinstance(each, type(self)) and each._model)
        position = list(models).index(self._model) if self._model else 0
        return self._first_prefix + next(islice(_suffixes(), position, None))

    @cached_property
    def _model(self) -> bytes:
        """The centres of the clusters, which identify a fit. They are empty if the result holds no readable model."""
        try:
            with safe_open(self.path / self._model_file, "numpy") as stored:
                return bytes(stored.get_tensor("means").tobytes())
        except (OSError, SafetensorError):
            return b""

    def _overlaps(self, results: Sequence[Result]) -> dict[int, str]:
        """For each cluster, a sentence on the cluster without a prefix that has most of its tiles."""
        import pandas as pd

        mapped = (each for each in results if isinstance(each, ResultWithClusters) and not each._first_prefix)
        first = next(mapped, None)
        if not first or not self._prefix(results) or (sample := self._sample()) is None:
            return {}
        other = np.full(len(sample), -1)
        for slide_id, rows in sample.groupby("slide_id").indices.items():
            other[rows] = self._clusters_in(first, slide_id, sample[["x", "y"]].to_numpy()[rows])
        counts = pd.crosstab(sample.cluster.to_numpy()[other >= 0], other[other >= 0])
        return {
            cluster: f" It overlaps most with Cluster {row.idxmax()} ({row.max()} of {row.sum()} sampled tiles)."
            for cluster, row in counts.iterrows()
        }

    def _clusters_in(self, other: ResultWithClusters, slide_id: str, coords: Indices) -> Indices | int:
        """The other result's cluster at the centre of each of these tiles, or -1. The two grids may differ."""
        ours, theirs = self._record(slide_id), other._record(slide_id)
        file = other.path / f"tiles/{slide_id}.npz"
        # Two cohorts may use one id for different slides.
        if not (ours and theirs and content_of(ours) == content_of(theirs) and file.is_file()):
            return -1
        with np.load(file) as stored:
            offsets = (coords + (ours["tile_side"] or 0) / 2)[:, None] - stored["coords"]
            covers = ((offsets >= 0) & (offsets < (theirs["tile_side"] or 1))).all(axis=2)
            return np.where(covers.any(axis=1), stored["clusters"][covers.argmax(axis=1)], -1)

    def _typical_tiles(self, captions: dict[int, str], colours: Sequence[Sequence[int]] | None = None) -> list[Tiles]:
        """A row of tiles for each of these clusters that has a picture."""
        best = self.table(BEST_TILES) if BEST_TILES in self.facts["files"] else None
        most, rows = _TILES_IN_A_ROW // (1 if len(captions) <= _MOST_FULL_ROWS else 2), []
        for cluster, caption in captions.items():
            if (name := f"atlas/{cluster}.jpg") not in self.facts["files"]:
                continue
            (images,) = read_sheet(self.path / name, rows=1)
            places = [] if best is None else best[best.cluster == cluster][["slide_id", "x", "y"]].to_numpy().tolist()
            # Version 0.3.0 left no gap for a tile that it could not read, so a shorter row cannot be matched.
            if len(places) == len(images):
                tiles = [self._tile(image, *place) for image, place in zip(images, places, strict=True)]
            else:
                tiles = [Tile(image, None, None) for image in images]
            shown = [tile for tile, image in zip(tiles, images, strict=True) if not is_blank(image)][:most]
            rows.append(Tiles(shown, caption, colours[cluster] if colours else None))
        return rows


def sample_tiles(slide_ids: Sequence[str], tiles_of: Callable[[str], tuple[Indices, NDArray[Any]]]) -> pd.DataFrame:
    """Random tiles of each cluster, from a random sample of slides. `tiles_of` gives coordinates and clusters."""
    import pandas as pd

    rng = np.random.default_rng(0)
    chosen = [slide_ids[each] for each in np.sort(rng.permutation(len(slide_ids))[:_SAMPLED_SLIDES])]
    coords, labels = zip(*map(tiles_of, chosen), strict=True)
    (x, y), slides = np.concatenate(coords).T, np.repeat(np.array(chosen, object), list(map(len, labels)))
    tiles = pd.DataFrame({"slide_id": slides, "x": x, "y": y, "cluster": np.concatenate(labels)})
    return tiles.sample(frac=1, random_state=rng).groupby("cluster").head(_SAMPLED_TILES).sort_index()


def _suffixes() -> Iterator[str]:
    return map("".join, chain.from_iterable(product(_LETTERS, repeat=length) for length in count()))
