"""The result of `translate`."""

from typing import TypedDict, cast

import pandas as pd

from ..common.blocks import Block, Caution, Collapsed, Heading, Headline, Picture, Section, Text
from ..common.nuclei.compare import comparison_blocks
from ..common.result import AnalysisResult
from .settings import Preset

_HEADLINE_MEASURES = {"count": "nuclei in a tile", "area": "nuclear area in µm²"}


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
        blocks: list[Block] = [
            Headline(headlines) if headlines else Caution("These tiles are too coarse to measure nuclei in."),
            Text(
                f"A CycleGAN learnt to translate tiles whose {facts['label']} is {first} into {second}, and back. It "
                f"was trained on the {len(training):,} tiles with the most attention in "
                f"{training.patient_id.nunique():,} training patients. Its changes to {len(held_out):,} tiles of "
                f"{held_out.patient_id.nunique():,} other patients show how the two classes' top tiles differ."
            ),
            Caution(
                "Translated tiles are synthetic, and are not evidence about a patient. They show any difference "
                "between the two sets of tiles, including stain and scanner, whether or not the classifier uses it."
            ),
        ]
        if settings["preset"] == "small":
            scale = f"{facts['working_mpp']:.2g} µm/px"
            blocks.append(Caution(f"The small preset works at {scale}, so both rows of tiles lack finer detail."))
        for name in sorted({first, second} - set(held_out.label)):
            blocks.append(
                Caution(f"No held-out patient was correctly predicted as {name}, so one direction was not tested.")
            )
        for sheet in facts["sheets"]:
            caption = f"Held-out tiles of class {sheet['label']} are above their translations to {sheet['target']}."
            blocks.append(Picture(self.path / sheet["file"], caption, 960))
        if headlines:
            blocks.append(Heading("Nuclei before and after"))
            blocks.append(Picture(self.path / "changes.png", "Each line is a held-out patient's mean."))
            blocks += comparison_blocks(self.comparisons)
        losses = Picture(self.path / "losses.png", f"Losses over {facts['steps']:,} steps.", 540)
        blocks.append(Collapsed("Training", [losses]))
        return Section("Translation between classes", blocks)

    def _headlines(self) -> list[tuple[str, str]]:
        headlines = []
        for change in self.metrics["changes"]:
            if change["measure"] not in _HEADLINE_MEASURES or change["before"] is None or change["after"] is None:
                continue
            description = f"{_HEADLINE_MEASURES[change['measure']]}, {change['label']} translated to {change['target']}"
            if change["toward"] is not None:
                direction = "toward" if change["toward"] else "not toward"
                description += f", {direction} the {change['target_mean']:.1f} of real {change['target']} tiles"
            headlines.append((f"{change['before']:.1f} to {change['after']:.1f}", description))
        return headlines
