"""The files that every result of `classify` has, whether it trained its models or was given them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ...cohorts.cohort import Cohort
from ...cohorts.columns import Member
from ...runs.results.writer import Draft
from ...runs.run import Run
from ..common.confounders import Strings, batch_factors
from ..common.folds import pretraining_note
from ..common.label_values import positive_class, with_counts
from .baseline import write_baseline
from .charts import draw_roc
from .clam import Clam
from .metrics import summarise
from .models import write_model
from .predictions import by_patient
from .selection import BagSource

_REASONS_SHOWN = 3


@dataclass(frozen=True)
class Study:
    """Who is classified."""

    slides: pd.DataFrame
    """slide_id, patient_id and label."""
    label: str | None
    classes: list[str]
    excluded: pd.DataFrame
    notes: list[str]
    table_notes: list[str] = field(default_factory=list)
    """How the tables were read."""
    factors: dict[str, Strings] = field(default_factory=dict)
    """Site, scanner and so on, for the patients in the order of their ids."""
    is_order_given: bool = False
    """Whether the user said which class is positive, by the order of --class-names."""

    @property
    def scored_classes(self) -> list[str]:
        """The classes with the positive one second. A stored model may have its outputs in the other order."""
        positive = None if self.is_order_given else positive_class(self.classes)
        return sorted(self.classes, key=lambda name: name == positive)

    def describe_classes(self) -> str:
        sizes = self.slides[["patient_id", "label"]].drop_duplicates().label.value_counts()
        counts = {name: int(sizes.get(name, 0)) for name in self.classes}
        listed = with_counts(counts) if any(counts.values()) else ", ".join(map(repr, self.classes))
        text = f"The classes of {self.label or 'the model'} are {listed}."
        if len(self.classes) != 2:
            return text
        text += f" The positive class is {self.scored_classes[1]!r}"
        if self.is_order_given or positive_class(self.classes):
            return f"{text}."
        return f"{text}, only because it is listed second: neither name means positive (see --class-names)."


def patient_factors(cohort: Cohort, run: Run, slides: pd.DataFrame, scanner_column: str | None) -> dict[str, Strings]:
    return batch_factors(cohort, run, slides.groupby("patient_id").slide_id.agg(list).tolist(), scanner_column)


def leave_out_bagless(cohort: Cohort, selections: list[BagSource]) -> None:
    """So that all selections have the same slides."""
    ids = [member.slide_id for member in cohort.members]
    cohort.exclude([next((each.faults[name] for each in selections if name in each.faults), "") for name in ids])


def write_outcome(
    draft: Draft, study: Study, selection: BagSource, models: dict[int, Clam], predictions: pd.DataFrame
) -> dict[str, Any]:
    """`models` come best first. Gives the metrics, which are for the caller to complete and write."""
    tested, slides, classes = predictions[predictions.part == "test"], study.slides, study.classes
    scored, is_external = study.scored_classes, "trained_in" in draft.facts
    metrics = summarise(tested, scored, is_external)
    metrics["positive_class"] = scored[1] if len(scored) == 2 else None
    if scored != classes and "confusion" in metrics:
        metrics["confusion"] = np.flip(metrics["confusion"])
    sizes = slides.assign(tiles=list(map(selection.count, slides.slide_id)))
    sizes = sizes.groupby("patient_id").agg({"label": "max", "tiles": "sum"})
    baseline, confounding = write_baseline(draft, sizes, study.factors, predictions, scored, is_external)
    metrics |= baseline
    members = [Member(*each) for each in tested[["slide_id", "patient_id"]].drop_duplicates().to_numpy()]
    notes = [*confounding, *study.notes, pretraining_note(selection.run, members)]
    if len(study.excluded):
        commonest = study.excluded.reason.value_counts().head(_REASONS_SHOWN)
        why = "; ".join(f"{reason} ({count})" for reason, count in commonest.items())
        notes.append(f"Left out: {why}. excluded.csv lists all {len(study.excluded)}.")
    if lone := [str(each["fold"]) for each in metrics["folds"] if np.isnan(each["auc"])]:
        notes.append(f"Folds whose test patients are all of one class have no AUC: {', '.join(lone)}.")
    draft.facts |= {"label": study.label, "classes": classes, "notes": list(filter(None, notes))}
    draft.facts |= {"table_notes": study.table_notes, "label_notes": [study.describe_classes()]}
    draft.facts |= {"clam": next(iter(models.values())).settings.clam, "folds_by_validation": list(models)}

    for fold, model in models.items():
        write_model(draft, fold, model)
    bags = [(selection.count(name), fingerprint(selection, name), selection.notes[name]) for name in slides.slide_id]
    draft.table("slides.csv", slides.join(pd.DataFrame(bags, columns=["tiles", "fingerprint", "notes"])))
    draft.table("excluded.csv", study.excluded)
    draft.table("predictions.csv", predictions)
    draft.table("patients.csv", patients := by_patient(tested, classes))
    if patients.label[patients.label != ""].nunique() > 1:
        draw_roc(draft.file("roc.png"), tested, scored)
    return metrics


def fingerprint(selection: BagSource, slide_id: str) -> str:
    """The hashes of the slide's file, pixels and features, by which it is known under another name."""
    return " ".join(sorted(selection.run.fingerprints(selection.run.usable_record(slide_id))))
