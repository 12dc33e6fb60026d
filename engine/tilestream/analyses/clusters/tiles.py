"""The features of some slides of a run, as one matrix."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.arrays import Indices
from ...core.devices import Device
from ...core.errors import InputError
from ...runs.run import Run
from .models.pca import Projection, fit_pca
from .models.rows import Rows


class TileRows:
    """Read and projected on every pass, unless made by `for_fitting`."""

    def __init__(
        self, run: Run, slide_ids: Sequence[str], device: Device, projection: Projection | None = None
    ) -> None:
        self.run, self.slide_ids, self.device = run, list(slide_ids), device
        self.counts = np.array([len(run.coords(slide_id)) for slide_id in slide_ids], np.int64)
        self._project(projection)

    @classmethod
    def for_fitting(cls, run: Run, slide_ids: Sequence[str], pca: int, device: Device) -> Self:
        """Projected on their own principal components, and kept on the device. Any number of fits may share them."""
        tiles = cls(run, slide_ids, device)
        if 0 < pca < tiles.rows.width and len(tiles.rows):
            tiles._project(fit_pca(tiles.rows, pca))
        tiles.rows.keep()
        return tiles

    def slides_of(self, numbers: Indices) -> Indices:
        return np.searchsorted(self.rows.starts, numbers, "right") - 1

    def locate(self, numbers: Indices) -> tuple[list[str], Indices]:
        """The slide and the top left of these rows."""
        slides, coords = self.slides_of(numbers), np.empty((len(numbers), 2), np.int64)
        for slide in np.unique(slides):
            own = slides == slide
            coords[own] = self.run.coords(self.slide_ids[slide])[numbers[own] - self.rows.starts[slide]]
        return [self.slide_ids[slide] for slide in slides], coords

    def _project(self, projection: Projection | None) -> None:
        self.projection = projection
        width = projection.axes.shape[1] if projection else self.run.encoder["width"]
        # Not a method: in a cycle of references, the kept rows would outlive their use.
        read = partial(_read, self.run, self.slide_ids, self.counts)
        self.rows = Rows(self.counts.tolist(), width, read, self.device.memory, convert=projection)


def _read(run: Run, slide_ids: list[str], counts: Indices, number: int) -> torch.Tensor:
    features = finite_features(run, slide_ids[number])
    if len(features) != counts[number]:
        raise InputError(f"{slide_ids[number]} changed while it was being read; try again when `embed` has ended")
    return torch.from_numpy(features)


def finite_features(run: Run, slide_id: str) -> NDArray[np.float16]:
    features = run.features(slide_id)
    # By the exponent's bits, since NumPy's own test of float16 is slower than the disk.
    if features.view(np.int16).max(initial=0) >= 0x7C00 or features.view(np.uint16).max(initial=0) >= 0xFC00:
        x, y = run.coords(slide_id)[~np.isfinite(features).all(axis=1)][0]
        raise InputError(
            f"{slide_id} has features that are not finite, first at x={x}, y={y}; embed or import it again"
        )
    return features
