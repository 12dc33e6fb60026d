"""The numbers that `cluster` writes."""

from collections.abc import Collection

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...core.arrays import Indices
from ...runs.results.writer import Draft
from .assignment import ClusterAssignment
from .slides import SlideChoice
from .tiles import TileRows


class TileFiles:
    """Takes posteriors in chunks of any size, and writes each slide's when they are complete."""

    def __init__(self, draft: Draft, tiles: TileRows) -> None:
        self._draft, self._run = draft, tiles.run
        self._slides = list(zip(tiles.slide_ids, tiles.counts, strict=True))[::-1]
        self._waiting: list[tuple[Tensor, Tensor]] = []

    def __call__(self, posteriors: Tensor, labels: Tensor) -> None:
        self._waiting.append((posteriors.half().cpu(), labels.cpu()))
        if sum(len(each) for each, _ in self._waiting) < self._slides[-1][1]:
            return
        posteriors, labels = map(torch.cat, zip(*self._waiting, strict=True))
        while self._slides and len(labels) >= self._slides[-1][1]:
            slide_id, count = self._slides.pop()
            np.savez(
                self._draft.file(f"tiles/{slide_id}.npz"),
                coords=self._run.coords(slide_id),
                clusters=labels[:count].numpy(),
                posteriors=posteriors[:count].numpy(),
            )
            posteriors, labels = posteriors[count:], labels[count:]
        self._waiting = [(posteriors, labels)]


def write_tables(draft: Draft, found: ClusterAssignment, choice: SlideChoice, fitted: Collection[str]) -> None:
    slides = {
        "slide_id": found.slide_ids,
        "patient_id": list(map(choice.patient_of, found.slide_ids)),
        "fitted_on": ["yes" if slide_id in fitted else "no" for slide_id in found.slide_ids],
        "tiles": found.tiles,
    }
    shares = {f"cluster_{number}": column.round(8) for number, column in enumerate(found.shares.T)}
    draft.table("shares.csv", pd.DataFrame(slides | shares))

    counts = counts_by_slide(found)
    sizes = counts.sum(axis=0)
    clusters = {
        "cluster": range(len(sizes)),
        "tiles": sizes,
        "share": sizes / sizes.sum(),
        "slides": (counts > 0).sum(axis=0),
    }
    clusters["main_slide"] = np.where(sizes, np.array(found.slide_ids)[counts.argmax(axis=0)], "")
    clusters["main_slide_share"] = counts.max(axis=0) / np.where(sizes, sizes, np.nan)
    draft.table("clusters.csv", pd.DataFrame(clusters))

    draft.table("best_tiles.csv", tile_table(found.best.slide_ids, found.best.coords, cluster=found.best.clusters))
    draft.table("left_out.csv", pd.DataFrame(choice.left_out.items(), columns=["slide_id", "reason"]))


def tile_table(slide_ids: list[str], coords: Indices, **columns: object) -> pd.DataFrame:
    """Such as --keep takes."""
    return pd.DataFrame({"slide_id": slide_ids, "x": coords[:, 0], "y": coords[:, 1]} | columns)


def counts_by_slide(found: ClusterAssignment) -> Indices:
    """[slides, k] tiles."""
    return np.array([np.bincount(own, minlength=found.shares.shape[1]) for own in found.labels_by_slide()])
