"""The chart of patients' measures, and sheets of outlined tiles."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from ...runs.results.writer import Draft
from ..common.figures import chart, palette, save_picture, tile_sheet
from .settings import TITLES

_EXAMPLES, _EXAMPLE_SIDE = 4, 320


def draw_measures(path: Path, sets: Mapping[str, pd.DataFrame], classes: Sequence[str]) -> None:
    """A dot for each patient, with the classes side by side within each set of tiles."""
    rng, width = np.random.default_rng(0), 0.8 / len(classes)
    with chart(path, 8, 4.8) as figure:
        for axes, (measure, title) in zip(figure.subplots(2, 3).flat, TITLES.items(), strict=True):
            dots = {}
            for place, tiles in enumerate(sets.values()):
                for number, (name, colour) in enumerate(zip(classes, palette(len(classes)) / 255, strict=True)):
                    means = tiles[tiles.label == name].groupby("patient_id")[measure].mean()
                    middle = place + (number + 0.5) * width - 0.4
                    across = middle + rng.uniform(-0.25, 0.25, len(means)) * width
                    dots[name] = axes.scatter(across, means, 14, color=colour, alpha=0.7, linewidths=0)
                    axes.hlines(means.mean(), middle - 0.38 * width, middle + 0.38 * width, "black", linewidth=1.2)
            axes.set(ylabel=title, xticks=range(len(sets)), xticklabels=list(sets), xlim=(-0.5, len(sets) - 0.5))
        figure.legend(dots.values(), dots.keys(), loc="outside upper center", ncols=min(len(classes), 5))


def save_examples(draft: Draft, sets: Mapping[str, pd.DataFrame], classes: Sequence[str]) -> list[dict[str, Any]]:
    """A strip of overlays for each set and class, from patients chosen without a look at them. Lists the strips."""
    strips: list[dict[str, Any]] = []
    for title, tiles in sets.items():
        for name in classes:
            own = tiles[(tiles.label == name) & tiles["count"].notna()].sort_values("picture")
            overlays = []
            for picture in own.drop_duplicates("patient_id").picture[:_EXAMPLES]:
                with Image.open(draft.file(f"overlays/{picture}.jpg")) as overlay:
                    overlays.append(np.asarray(overlay.resize((_EXAMPLE_SIDE,) * 2)))
            if overlays:
                strips.append(
                    {"tiles": title, "class": name, "file": f"examples_{len(strips)}.jpg", "count": len(overlays)}
                )
                save_picture(draft.file(strips[-1]["file"]), tile_sheet([overlays]))
    return strips
