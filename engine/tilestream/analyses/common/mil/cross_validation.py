"""The steps that `classify` and `regress` share: training all folds, on one run or on several that are compared."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
from rich.progress import Progress

from ....cohorts.cohort import Cohort
from ....cohorts.splits import Split
from ....core.arrays import Indices
from ....core.errors import InputError
from ....runs.progress import plain_console
from ....runs.results.writer import Draft, write_result
from ....runs.run import Run
from ....runs.signature import require_one_tile_size
from ....tiling.settings import RegionSettings
from ..bags import BagFacts, BagSource, describe_bags, exclude_slides_without_bags
from .checkpoints import Checkpoints, checkpoints_for
from .folds import MilFold, Model, Sampler, make_folds
from .loader import BagLoader
from .settings import MilTrainingSettings
from .trainer import MilTrainer

Scores = TypeVar("Scores")


class Variants:
    """Each run within the regions and, if wanted, on the whole tissue. All have the same patients and folds."""

    def __init__(self, paths: Sequence[Path], regions: RegionSettings, whole_tissue_too: bool) -> None:
        self.runs = [Run(path) for path in dict.fromkeys(path.resolve() for path in paths)]
        all_regions, whole = [regions], RegionSettings()
        if whole_tissue_too:
            all_regions.append(whole)
            if cropped := [run.path for run in self.runs if describe_bags(run, whole)["tissue"] != "whole"]:
                raise InputError(
                    f"{cropped[0]} was embedded within regions; embed the whole tissue for --whole-tissue-too"
                )
        self._variants = [(run, each) for run in self.runs for each in all_regions]
        self._sources: list[BagSource] = []
        self._slide_ids: list[str] = []

    def find_bags(self, cohort: Cohort) -> None:
        """Finds the tiles of every variant, and excludes the slides that lack them in any."""
        slide_ids = [member.slide_id for member in cohort.members]
        self._sources = [BagSource.of(*variant, slide_ids) for variant in self._variants]
        exclude_slides_without_bags(cohort, self._sources)
        self._slide_ids = [member.slide_id for member in cohort.members]
        for other in self.runs[1:]:
            require_one_tile_size(other, self._slide_ids)

    def write(
        self,
        out: Path,
        kind: str,
        settings: Sequence[object],
        question: Mapping[str, Any],
        write_one: Callable[[Draft, BagSource, BagFacts, Checkpoints], Scores],
        compare: Callable[[Scores, Scores], Mapping[str, object]],
    ) -> None:
        """The first variant gives the result itself. Each other one gives a result inside it.

        `compare` takes a variant's scores and those of the first, and returns its metrics for comparison.csv.
        """
        (run, regions), sources = self._variants[0], self._sources
        with (
            checkpoints_for(out) as checkpoints,
            write_result(out, kind, *settings, regions, runs=self.runs, question=question) as main,
        ):
            main.used_slides(self._slide_ids)
            facts = describe_bags(run, regions)
            first = write_one(main, sources[0], facts, checkpoints)
            rows = [_comparison_row(facts, compare(first, first), ".")]
            for number, (other, chosen) in enumerate(self._variants[1:], 1):
                facts = describe_bags(other, chosen)
                name = f"compared/{number}-" + re.sub(r"[^\w.-]+", "-", f"{other.path.name}-{facts['tissue']}")
                with write_result(main.folder / name, kind, *settings, chosen, runs=[other], question=question) as own:
                    own.facts["is_compared"] = True
                    own.used_slides(self._slide_ids)
                    scores = write_one(own, sources[number], facts, checkpoints)
                rows.append(_comparison_row(facts, compare(scores, first), name))
            if len(rows) > 1:
                main.table("comparison.csv", pd.DataFrame(rows))


def _comparison_row(facts: BagFacts, metrics: Mapping[str, object], folder: str) -> dict[str, object]:
    row = {"run": Path(facts["run"]).name, "magnification": facts["magnification"], "tissue": facts["tissue"]}
    return {**row, **metrics, "result": folder, "encoder": facts["signature"]["encoder"]}


def check_splits(splits: Sequence[Split]) -> list[str]:
    """Refuses a fold that tests nobody. Returns a note if a fold has no validation patients."""
    for number, split in enumerate(splits):
        if not split.patients["test"]:
            raise InputError(f"fold {number} has no test patient in this cohort; give other --splits")
    if all(split.patients["val"] for split in splits):
        return []
    return ["Folds without validation patients train for all epochs, and cannot be ranked."]


def fold_rows(slides: pd.DataFrame, splits: Sequence[Split]) -> pd.DataFrame:
    """A row for each slide in each fold. Its index is the slide's position in `slides`, which is its bag's number."""
    rows = pd.concat(
        slides[slides.patient_id.isin(patients)].assign(fold=fold, part=part)
        for fold, split in enumerate(splits)
        for part, patients in split.patients.items()
    )
    first = ["slide_id", "patient_id", "fold", "part"]
    return rows[[*first, *rows.columns.drop(first)]]


def train_folds(
    bags: BagLoader,
    rows: pd.DataFrame,
    make_model: Callable[[Indices], Model],
    sampler: Sampler,
    settings: MilTrainingSettings,
    seed: int,
    checkpoints: Checkpoints,
    facts: BagFacts,
) -> list[MilFold[Model]]:
    """Trains a model for each fold of the `fold_rows`, and shows the progress."""
    parts = [
        (fold.index[fold.part == "train"].to_numpy(), fold.index[fold.part == "val"].to_numpy())
        for _, fold in rows.groupby("fold")
    ]
    folds = make_folds(bags, parts, make_model, sampler, settings, seed)
    title, console = f"{facts['magnification']}, {facts['tissue']} tissue", plain_console(quiet=False)
    running = dict(enumerate(fold.stopping for fold in folds))
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=settings.epochs * len(folds))

        def show_progress() -> None:
            for number in [number for number, stopping in running.items() if stopping.is_done]:
                epochs = len(running.pop(number).losses)
                if not console.is_terminal:
                    console.print(f"{title}: fold {number} stopped after {epochs} epochs")
            stopped = settings.epochs * (len(folds) - len(running))
            bar.update(task, completed=stopped + sum(len(each.losses) for each in running.values()))

        MilTrainer.for_device(bags, settings, folds[0].model.settings).train(folds, checkpoints, show_progress)
    return folds
