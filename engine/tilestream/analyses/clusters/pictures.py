"""Clusters on their slides, each slide's shares, and the UMAP."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ...core.arrays import Indices, Pixels
from ...core.prefetch import prefetch
from ...runs.pixels import RunPixels
from ...runs.results.writer import Draft
from ..common.figures import chart, palette, save_picture
from .assignment import ClusterAssignment
from .atlas import SLIDES_AT_ONCE
from .tables import tile_table
from .tiles import TileRows
from .umap import NEIGHBOURS, umap

_NAMED_SLIDES, _COLOURED_SLIDES, _LONGEST_NAME = 60, 8, 28
_OPACITY, _USUAL_GREY, _KEYS_ACROSS = 0.6, 170, 25


def draw_maps(draft: Draft, pixels: RunPixels, found: ClusterAssignment, most: int) -> list[str]:
    """Returns the slides that were drawn. One whose file cannot be had is drawn on white."""
    colours, labels = palette(found.shares.shape[1]), found.labels_by_slide()

    def draw(_: int, number: int) -> str:
        slide_id = found.slide_ids[number]
        save_picture(draft.file(f"maps/{slide_id}.jpg"), _map(pixels, slide_id, colours[labels[number]]))
        return slide_id

    drawn = list(prefetch(draw, _spread(len(labels), most).tolist(), SLIDES_AT_ONCE))
    if drawn:
        _draw_key(draft, colours)
    return drawn


def draw_shares(draft: Draft, found: ClusterAssignment) -> None:
    """Slides with the same main cluster lie together."""
    shares, is_named = found.shares, len(found.shares) <= _NAMED_SLIDES
    order = np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))
    with chart(draft.file("shares.png"), 7.5, max(2.2, 1 + 0.115 * len(shares)) if is_named else 5) as figure:
        axes = figure.subplots()
        image = axes.imshow(100 * shares[order], cmap="magma_r", aspect="auto", vmin=0)
        axes.set(xlabel="Cluster", ylabel="" if is_named else f"{len(shares):,} slides", yticks=[])
        axes.locator_params("x", integer=True)
        if is_named:
            axes.set_yticks(range(len(order)), [_short(found.slide_ids[each]) for each in order], fontsize=6.5)
        figure.colorbar(image, label="% of the slide's tiles", aspect=30)


def draw_umap(draft: Draft, tiles: TileRows, found: ClusterAssignment, size: int, seed: int) -> None:
    """Of a uniform sample."""
    if (size := min(size, len(tiles.rows))) <= NEIGHBOURS:
        return
    numbers = np.sort(np.random.default_rng(seed).choice(len(tiles.rows), size, replace=False))
    places, labels, slides = umap(tiles.rows.take(numbers), seed), found.labels[numbers], tiles.slides_of(numbers)
    draft.table(
        "umap.csv", tile_table(*tiles.locate(numbers), cluster=labels, umap_1=places[:, 0], umap_2=places[:, 1])
    )
    shuffled = np.random.default_rng(seed).permutation(size)  # so that no slide is drawn on top of all others
    places, labels, slides = places[shuffled], labels[shuffled], slides[shuffled]
    dots = {"s": np.clip(25_000 / size, 1, 16), "linewidths": 0}
    with chart(draft.file("umap.png"), 9.5, 4.6) as figure:
        by_cluster, by_slide = figure.subplots(1, 2, sharex=True, sharey=True)
        by_cluster.scatter(*places.T, c=palette(found.shares.shape[1])[labels] / 255, **dots)
        for label in np.unique(labels):
            box = {"boxstyle": "round,pad=0.12", "facecolor": "white", "alpha": 0.75, "linewidth": 0}
            by_cluster.text(*_middle(places[labels == label]), str(label), size=6, ha="center", va="center", bbox=box)
        # As in the paper, a few slides stand out from the rest: thousands of colours would show nothing.
        largest = np.argsort(-np.bincount(slides), kind="stable")[:_COLOURED_SLIDES]
        largest = largest[np.isin(largest, slides)]
        by_slide.scatter(*places[~np.isin(slides, largest)].T, color="0.85", **dots)
        colours = np.zeros((len(found.slide_ids), 3))
        colours[largest] = palette(len(largest)) / 255
        shown = np.isin(slides, largest)
        by_slide.scatter(*places[shown].T, c=colours[slides[shown]], **dots | {"s": max(5, dots["s"])})
        keys = [by_slide.scatter([], [], color=colours[slide]) for slide in largest]
        names = [_short(found.slide_ids[slide]) for slide in largest]
        figure.legend(keys, names, loc="outside right center", fontsize=7, handletextpad=0.1)
        for axes, title in ((by_cluster, "By cluster"), (by_slide, "By slide")):
            axes.set(title=title, xticks=[], yticks=[], xlabel="UMAP 1", ylabel="UMAP 2")


def _map(pixels: RunPixels, slide_id: str, colours: Pixels) -> Pixels:
    """Colours are never blended, as two would look like a third cluster: overlapping tiles show their middles."""
    run, (backdrop, downsample) = pixels.run, pixels.backdrop(slide_id)
    side = run.usable_record(slide_id)["tile_side"] or 1
    margin = side * (run.info["settings"].get("overlap") or 0) / 2
    starts, ends = (np.rint((run.coords(slide_id) + each) / downsample).astype(int) for each in (margin, side - margin))
    painted, covered = np.zeros_like(backdrop), np.zeros(backdrop.shape[:2], np.uint8)
    boxes = np.hstack([starts, np.maximum(ends, starts + 1)]).clip(0).tolist()
    for (left, top, right, bottom), colour in zip(boxes, colours, strict=True):
        painted[top:bottom, left:right], covered[top:bottom, left:right] = colour, 1
    # Over grey, since stain would shift the colours from those of the key.
    grey = cv2.cvtColor(cv2.cvtColor(backdrop, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return np.asarray(
        cv2.copyTo(cv2.addWeighted(painted, _OPACITY, grey, 1 - _OPACITY, 0), covered, backdrop), np.uint8
    )


def _draw_key(draft: Draft, colours: Pixels) -> None:
    down, across = np.divmod(np.arange(len(colours)), _KEYS_ACROSS)
    with chart(draft.file("maps/key.png"), 7.5, 0.1 + 0.3 * (down[-1] + 1)) as figure:
        axes = figure.subplots()
        axes.scatter(
            across, down, 300, (_OPACITY * colours + (1 - _OPACITY) * _USUAL_GREY) / 255, marker="s", linewidths=0
        )
        for number, place in enumerate(zip(across, down, strict=True)):
            axes.annotate(str(number), place, size=7, ha="center", va="center")
        axes.set(xlim=(-0.5, _KEYS_ACROSS - 0.5), ylim=(down[-1] + 0.5, -0.5))
        axes.set_axis_off()


def _spread(count: int, most: int) -> Indices:
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def _middle(places: NDArray[np.float32]) -> NDArray[np.float32]:
    """One of the points, as the median of a cluster in two parts may lie between them."""
    return places[np.square(places - np.median(places, axis=0)).sum(axis=1).argmin()]


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
