"""Regroups rendered chunks into batches, and completes each slide's report."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from ..core.arrays import Indices
from ..core.devices import Device, record_stream
from .chunks import ChunkPart
from .focus import Scores
from .plan import SlideJob

MAX_DAMAGED_FRACTION = 0.01


# It is not frozen, because Lightning assigns to the fields of its copy when it changes their precision.
@dataclass
class Batch:
    """Tiles, with the slide and the position of each."""

    images: torch.Tensor
    """uint8 [N, H, W, 3], on the stream's device."""
    slide: torch.Tensor
    """int64 [N], positions in the stream's `slides`, on the CPU."""
    coords: torch.Tensor
    """int64 [N, 2], x and y of each tile's top left in level-0 pixels, on the CPU."""
    focus: torch.Tensor
    """float32 [N], each tile's focus score from 0 to 1, on the CPU. It is NaN where there is nothing to measure."""
    step: int | None = None
    """With a sampler, the batch's number."""
    mpp: torch.Tensor | None = None
    """With a sampler, float64 [N], each tile's true pixel size, on the CPU."""
    views: Sequence[torch.Tensor] = ()
    """The augmented views, if the stream has `views`."""
    _on_use: Callable[[], None] | None = field(default=None, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.slide)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """Return the batch with all its tensors on `device`. Lightning calls this before each step."""
        if self._on_use:
            self._on_use()

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device=device, non_blocking=non_blocking)

        tensors: dict[str, Any] = {name: moved(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, views=[moved(view) for view in self.views], **tensors)


@dataclass(frozen=True)
class _Piece:
    """The tiles that one part of a chunk gives to one batch."""

    slide: int
    images: torch.Tensor
    rows: Indices
    """The piece's rows of `images`, in ascending order."""
    coords: Indices
    focus: Scores

    def view(self) -> torch.Tensor | None:
        """The piece's images, if no dropped tile lies between them."""
        first, stop = int(self.rows[0]), int(self.rows[-1]) + 1
        return self.images[first:stop] if stop - first == len(self.rows) else None


def batches(
    chunks: Iterable[list[ChunkPart]], batch_size: int, device: Device, skipped: int = 0
) -> Iterator[Batch | SlideJob]:
    """Yield full batches, and a short one at the end or at an empty chunk. A slide's job follows its last tile.

    The first `skipped` tiles of the first slide are counted in its report, but are in no batch.
    """
    pieces: list[_Piece] = []
    ended: list[SlideJob] = []
    remaining, since = batch_size, time.perf_counter()
    for parts in chain(chunks, [[]]):
        if not parts and pieces:
            yield _join(pieces, device)
            yield from ended
            pieces, ended, remaining = [], [], batch_size
        for part in parts:
            job, start = part.job, min(skipped, len(part.kept))
            skipped = 0 if part.is_last else skipped - start
            _add_to_report(part)
            while start < len(part.kept) and job.report.status != "failed":
                own = slice(start, start + remaining)
                piece = _Piece(job.index, part.images, part.kept[own], part.coords[own], part.focus[own])
                start, remaining = own.stop, remaining - len(piece.rows)
                # A piece keeps its whole chunk alive for as long as the batch takes to fill.
                if remaining and 16 * len(piece.rows) * part.images[0].nbytes < part.images.untyped_storage().nbytes():
                    piece = replace(piece, images=_copy_images([piece], device), rows=np.arange(len(piece.rows)))
                pieces.append(piece)
                if not remaining:
                    yield _join(pieces, device)
                    yield from ended
                    pieces, ended, remaining = [], [], batch_size
            if part.is_last:
                now = time.perf_counter()
                job.report.seconds, since = round(now - since, 3), now
                job.close()
                if pieces and job.report.tiles:
                    ended.append(job)
                else:
                    yield job


def _join(pieces: list[_Piece], device: Device) -> Batch:
    images = pieces[0].view() if len(pieces) == 1 else None
    if images is None:
        images = _copy_images(pieces, device)
    else:
        record_stream(images)
    slide = np.concatenate([np.full(len(piece.rows), piece.slide, np.int64) for piece in pieces])
    coords = np.concatenate([piece.coords for piece in pieces])
    focus = np.concatenate([piece.focus for piece in pieces])
    return Batch(images, torch.from_numpy(slide), torch.from_numpy(coords), torch.from_numpy(focus))


def _copy_images(pieces: list[_Piece], device: Device) -> torch.Tensor:
    """Join the pieces and leave out the dropped tiles in a single copy, on the current stream."""
    images, start = device.empty(sum(len(piece.rows) for piece in pieces), *pieces[0].images.shape[1:]), 0
    for piece in pieces:
        out, start = images[start : start + len(piece.rows)], start + len(piece.rows)
        record_stream(piece.images)
        if not device.kernels:
            # PyTorch's own threads would compete with the decoding. In its default mode, NumPy would copy twice.
            piece.images.numpy().take(piece.rows, axis=0, out=out.numpy(), mode="clip")
        elif (view := piece.view()) is not None:
            out.copy_(view)
        else:
            torch.index_select(piece.images, 0, device.upload(torch.from_numpy(piece.rows)), out=out)
    return images


def _add_to_report(part: ChunkPart) -> None:
    report, plan = part.job.report, part.job.plan
    if report.status == "failed" or plan is None:
        return
    report.source_tiles += part.source_tiles
    report.declined_tiles += part.fallback_tiles
    report.damaged_tiles += len(part.damaged_coords)
    report.damaged_coords += part.damaged_coords.tolist()
    selected = len(plan.selection.coords)
    if part.error:
        report.fail(part.error)
    elif report.damaged_tiles > MAX_DAMAGED_FRACTION * selected:
        report.fail(
            f"over 1% of its tiles are damaged ({report.damaged_tiles} of {selected}); download or copy it again"
        )
    else:
        report.tiles += len(part.coords)
        report.blurred_tiles += len(part.dropped_focus)
        part.job.focus += [part.focus, part.dropped_focus]
