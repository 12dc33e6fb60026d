"""Translates the held-out tiles, measures their nuclei before and after, and draws the pictures."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from ...core.arrays import Pixels
from ...core.devices import Device
from ...core.tensor_files import Tensors
from ...runs.results.writer import Draft
from ...training.backbones import channels_last
from ...training.stepper import strip_prefix
from ..common.figures import chart, palette, save_picture, tile_sheet
from ..common.nuclei import Unit
from ..common.nuclei.compare import compare_translated
from ..common.nuclei.measure import MEASURE_TITLES, MEASURES, measure_tiles
from .cyclegan import LOSSES, Generator, to_network_input
from .result import MeasureChange, TranslateMetrics, TranslationSheet
from .training import TrainingInputs

_PIXELS_AT_ONCE = 1 << 19
_TILES_PER_SHEET = 7
_CHARTED_MEASURES = ("count", "area")


def resize_tiles(images: Pixels, side: int) -> Pixels:
    resized = np.empty((len(images), side, side, 3), np.uint8)
    for number, image in enumerate(images):
        resized[number] = np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))
    return resized


class TrainedGenerators:
    def __init__(self, inputs: TrainingInputs, trained: Tensors, device: Device) -> None:
        self.classes, self._side, self._device = inputs.classes, inputs.parameters.side, device.memory
        self._networks = nn.ModuleList(Generator(inputs.parameters.spec) for _ in self.classes)
        self._networks.load_state_dict(strip_prefix(trained, "generators."))
        channels_last(self._networks.to(self._device))

    @torch.inference_mode()
    def translate(self, images: Pixels, label: str) -> tuple[Pixels, Pixels]:
        """Returns tiles of one class before and after translation. Both were resized to the training scale and back."""
        network, originals = self._networks[self.classes.index(label)], resize_tiles(images, self._side)
        translated = [
            ((network(to_network_input(batch.to(self._device))) + 1) * 127.5).round().byte().movedim(1, -1).cpu()
            for batch in torch.from_numpy(originals).split(max(1, _PIXELS_AT_ONCE // self._side**2))
        ]
        return resize_tiles(originals, images.shape[1]), resize_tiles(torch.cat(translated).numpy(), images.shape[1])


def write_evaluation(
    draft: Draft, generators: TrainedGenerators, tiles: pd.DataFrame, images: Pixels, by: Unit
) -> list[TranslationSheet]:
    """`tiles` has a row for each image, with its `mpp`. Returns the sheets of examples that were saved."""
    first, second = generators.classes
    tiles = tiles.assign(target=tiles.label.map({first: second, second: first}))
    before, after = np.empty_like(images), np.empty_like(images)
    sheets: list[TranslationSheet] = []
    for label, rows in tiles.groupby("label", sort=False).indices.items():
        before[rows], after[rows] = generators.translate(images[rows], label)
        # The sheet shows each patient's top tile and then their second, so no tile is chosen for how it looks.
        ranks = tiles.iloc[rows].groupby("patient_id").cumcount().to_numpy()
        shown = rows[np.argsort(ranks, kind="stable")[:_TILES_PER_SHEET]]
        file = f"sheet_{len(sheets)}.jpg"
        save_picture(draft.file(file), tile_sheet([before[shown], after[shown]]))
        sheets.append(TranslationSheet(label=label, target=tiles.target.iloc[rows[0]], file=file))

    measures = {}
    for stage, pictures in (("before", before), ("after", after)):
        tiles[stage] = [f"tiles/{number}.{stage}.png" for number in range(len(tiles))]
        for name, picture in zip(tiles[stage], pictures, strict=True):
            save_picture(draft.file(name), picture)
        measures[stage] = measure_tiles(pictures, tiles.mpp.to_numpy())
    measured = tiles.join(measures["before"].add_suffix("_before")).join(measures["after"].add_suffix("_after"))
    draft.table("tiles.csv", measured)
    draft.table("comparison.csv", compare_translated(tiles, measures["before"], measures["after"], by))
    patients = measured.groupby(["label", "patient_id"]).mean(numeric_only=True)
    class_means = patients.groupby("label").mean().reindex(generators.classes)
    changes = [_change(class_means, sheet["label"], sheet["target"], name) for sheet in sheets for name in MEASURES]
    draft.json("metrics.json", TranslateMetrics(changes=changes))
    _draw_changes(draft, patients, first, second)
    return sheets


def write_losses(draft: Draft, history: NDArray[np.float32]) -> None:
    """Each row of the table holds the mean losses of the steps since the previous row."""
    rows = history[history[:, 0] > 0]
    losses = pd.DataFrame(rows[:, 1:] / rows[:, :1], columns=LOSSES).astype(float).round(5)
    losses.insert(0, "step", np.cumsum(rows[:, 0].astype(int)))
    draft.table("losses.csv", losses)
    with chart(draft.file("losses.png"), 5.5, 2.6) as figure:
        axes = figure.subplots()
        for name in LOSSES:
            if losses[name].any():
                axes.plot(losses.step, losses[name], label=name)
        axes.set(xlabel="Step", ylabel="Loss, both directions", ylim=0)
        figure.legend(loc="outside right upper")


def _change(class_means: pd.DataFrame, label: str, target: str, measure: str) -> MeasureChange:
    before, after = class_means.loc[label, [f"{measure}_before", f"{measure}_after"]]
    target_mean = class_means.loc[target, f"{measure}_before"]
    agreement = (after - before) * (target_mean - before)
    toward = None if np.isnan(agreement) else bool(agreement > 0)
    return MeasureChange(
        label=label, target=target, measure=measure, before=before, after=after, target_mean=target_mean, toward=toward
    )


def _draw_changes(draft: Draft, patients: pd.DataFrame, first: str, second: str) -> None:
    with chart(draft.file("changes.png"), 7.5, 3) as figure:
        for axes, measure in zip(figure.subplots(1, len(_CHARTED_MEASURES)), _CHARTED_MEASURES, strict=True):
            for number, (name, colour) in enumerate(zip((first, second), palette(2) / 255, strict=True)):
                of_class = patients[patients.index.get_level_values("label") == name]
                values = of_class[[f"{measure}_before", f"{measure}_after"]].to_numpy().T
                axes.plot([2 * number, 2 * number + 1], values, "o-", color=colour, alpha=0.6, markersize=3, lw=0.8)
            axes.set_xticks(range(4), [first, f"translated to\n{second}", second, f"translated to\n{first}"])
            axes.set(ylabel=MEASURE_TITLES[measure], xlim=(-0.4, 3.4), ylim=0)
