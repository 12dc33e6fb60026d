"""Regroups rendered chunks into batches, and completes each slide's report."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch

from ..core.devices import Device, record_stream
from .chunks import ChunkPart
from .plan import SlideJob

MAX_DAMAGED_FRACTION = 0.01


@dataclass(frozen=True)
class Batch:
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

    def __len__(self) -> int:
        return len(self.slide)


def batches(chunks: Iterable[list[ChunkPart]], batch_size: int, device: Device) -> Iterator[Batch | SlideJob]:
    """Yield full batches, and a short one at the end or at an empty chunk. A slide's job follows its last tile."""
    pieces: list[Batch] = []
    ended: list[SlideJob] = []
    remaining, since = batch_size, time.perf_counter()
    for parts in chain(chunks, [[]]):
        if not parts and pieces:
            yield _join(pieces, device)
            yield from ended
            pieces, ended, remaining = [], [], batch_size
        for part in parts:
            job, images = part.job, part.images
            coords, focus = torch.from_numpy(part.coords), torch.from_numpy(part.focus)
            _add_to_report(part)
            record_stream(images)
            while len(coords) and job.report.status != "failed":
                taken = min(remaining, len(coords))
                piece = Batch(images[:taken], torch.full((taken,), job.index), coords[:taken], focus[:taken])
                images, coords, focus = images[taken:], coords[taken:], focus[taken:]
                remaining -= taken
                # A view keeps its whole chunk alive for as long as the batch takes to fill.
                if remaining and 16 * piece.images.nbytes < images.untyped_storage().nbytes():
                    piece = replace(piece, images=piece.images.clone())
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


def _join(pieces: list[Batch], device: Device) -> Batch:
    if len(pieces) == 1:
        return pieces[0]
    slide = torch.cat([piece.slide for piece in pieces])
    coords = torch.cat([piece.coords for piece in pieces])
    focus = torch.cat([piece.focus for piece in pieces])
    images = device.empty(len(slide), *pieces[0].images.shape[1:])
    return Batch(torch.cat([piece.images for piece in pieces], out=images), slide, coords, focus)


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
