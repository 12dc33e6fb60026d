"""The result of `translate`."""

from typing import Any, TypedDict, cast

import pandas as pd
from PIL import Image

from ...core.notation import counted, format_change, with_interval
from ..common.blocks import (
    Block,
    Caution,
    Collapsed,
    Headline,
    Picture,
    Section,
    Text,
    Tile,
    Tiles,
    collapsed,
)
from ..common.nuclei.compare import comparison_blocks
from ..common.result import AnalysisResult
from .settings import Preset

_HEADLINE_MEASURES = {"count": "nuclei in a tile", "area": "nuclear area in µm²"}
_EXAMPLES, _EXPANDED_EXAMPLES = 8, 4


class TranslationSheet(TypedDict):
    """A picture of tiles of the class `label` above their translations to `target`."""

    label: str
    target: str
    file: str


class TranslateFacts(TypedDict):
    """What `translate` adds to the manifest."""

    label: str | None
    classes: list[str]
    mpp: float
    working_mpp: float
    steps: int
    sheets: list[TranslationSheet]


class MeasureChange(TypedDict):
    """The mean of one measure over held-out patients, before and after the translation from `label` to `target`."""

    label: str
    target: str
    measure: str
    before: float | None
    after: float | None
    target_mean: float | None
    """The mean in real tiles of the target class, or None if that class has no held-out tile."""
    toward: bool | None
    """Whether the measure moved toward `target_mean`."""


class TranslateMetrics(TypedDict):
    """The contents of metrics.json."""

    changes: list[MeasureChange]


class _StoredSettings(TypedDict):
    preset: Preset


class TranslateResult(AnalysisResult):
    """Held-out tiles that a CycleGAN translated into the other class, and the changes in their nuclei."""

    @property
    def info(self) -> TranslateFacts:
        """The label, the two classes, the number of steps and the other facts in the manifest."""
        return cast(TranslateFacts, self.facts)

    @property
    def metrics(self) -> TranslateMetrics:
        """Its `changes` give each nuclear measure before and after translation, in each direction."""
        return self.json("metrics.json")

    @property
    def tiles(self) -> pd.DataFrame:
        """A row for each held-out tile, with its picture files and its measures before and after translation."""
        return self.table("tiles.csv", ("label", "target"))

    @property
    def training_tiles(self) -> pd.DataFrame:
        """A row for each tile that the CycleGAN was trained on."""
        return self.table("training_tiles.csv", ("label",))

    @property
    def comparisons(self) -> pd.DataFrame:
        """A row for each test of the translated tiles against their originals or real tiles of the target class."""
        return self.table("comparison.csv", ("first", "second"))

    @property
    def losses(self) -> pd.DataFrame:
        """The mean training losses over the steps since the previous row."""
        return self.table("losses.csv")

    def summary(self) -> str:
        lines = [f"{value} {description}" for value, description in self._headlines()]
        return "\n".join([*lines, f"wrote {self.path}"])

    def section(self) -> Section:
        facts = self.info
        settings: _StoredSettings = self.facts["settings"]
        training, held_out, headlines = self.training_tiles, self.tiles, self._headlines()
        first, second = facts["classes"]
        method = (
            f"A CycleGAN learnt to translate tiles whose {facts['label']} is {first} into {second}, and back. It "
            f"was trained on the {len(training):,} tiles with the most attention in "
            f"{training.patient_id.nunique():,} training patients. Its changes to {len(held_out):,} tiles of "
            f"{held_out.patient_id.nunique():,} other patients show how the two classes' top tiles differ."
        )
        blocks: list[Block] = [
            Headline(headlines) if headlines else Caution("These tiles are too coarse to measure nuclei in."),
            Caution(
                "Translated tiles are synthetic, and are not evidence about a patient. They show any difference "
                "between the two sets of tiles, including stain and scanner, whether or not the classifier uses it.",
                "general",
            ),
        ]
        if settings["preset"] == "small":
            scale = f"{facts['working_mpp']:.2g} µm/px"
            blocks.append(Caution(f"The small preset works at {scale}, so the tiles lack finer detail.", "general"))
        for name in sorted({first, second} - set(held_out.label)):
            blocks.append(
                Caution(f"No held-out patient was correctly predicted as {name}, so one direction was not tested.")
            )
        further = []
        for (label, target), rows in held_out.groupby(["label", "target"], sort=False):
            # Each patient's top tile comes before their second, so no tile is chosen for how it looks.
            shown = rows.iloc[rows.groupby("patient_id").cumcount().argsort(kind="stable")[:_EXAMPLES]]
            tiles = [self._stage(row, stage) for row in shown.itertuples() for stage in ("before", "after")]
            caption = f"Held-out tiles of class {label}, each followed by its translation to {target}."
            blocks.append(Tiles(tiles[: 2 * _EXPANDED_EXAMPLES], caption))
            further += [Tiles(rest, caption)] if (rest := tiles[2 * _EXPANDED_EXAMPLES :]) else []
        blocks += collapsed("More tiles", further)
        if headlines:
            changes = Picture(self.path / "changes.png", "Each line is a held-out patient's mean.")
            blocks.append(Collapsed("Nuclei before and after", [changes, *comparison_blocks(self.comparisons)]))
        losses = Picture(self.path / "losses.png", f"Losses over {facts['steps']:,} steps.", 540)
        blocks.append(Collapsed("Method and training", [Text(method), losses]))
        return Section("Translation between classes", self._finding(), blocks)

    def _stage(self, row: Any, stage: str) -> Tile:
        with Image.open(file := self.path / getattr(row, stage)) as image:
            note = "real" if stage == "before" else "synthetic"
            return Tile(file, (row.slide_id, row.x, row.y), image.width * row.mpp, note)

    def _finding(self) -> str:
        paired = self.comparisons.query("test == 'paired t' and measure == 'count'").dropna(subset="difference")
        if paired.empty:
            return "A CycleGAN translated tiles between the classes, but their nuclei could not be measured."
        row = paired.iloc[0]
        target = next(name for name in self.info["classes"] if name != row["first"])
        return (
            f"When {row['first']} tiles were made to look {target}, their number of nuclei changed "
            f"{format_change(row.first_mean, row.second_mean)}, a difference of "
            f"{with_interval(row.difference, (row.low, row.high), 1, signed=True)} in "
            f"{counted(row.first_n, f'held-out {row.unit}')}. The translated tiles are synthetic."
        )

    def _headlines(self) -> list[tuple[str, str]]:
        headlines = []
        for change in self.metrics["changes"]:
            if change["measure"] not in _HEADLINE_MEASURES or change["before"] is None or change["after"] is None:
                continue
            description = f"{_HEADLINE_MEASURES[change['measure']]}, {change['label']} translated to {change['target']}"
            if change["toward"] is not None:
                direction = "toward" if change["toward"] else "not toward"
                description += f", {direction} the {change['target_mean']:.1f} of real {change['target']} tiles"
            headlines.append((format_change(change["before"], change["after"]), description))
        return headlines
