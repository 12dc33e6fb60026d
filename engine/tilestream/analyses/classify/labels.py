"""The slides that are classified, with their patients and labels."""

from dataclasses import dataclass, field

import pandas as pd

from ...cohorts.cohort import Cohort
from ..common.confounders import Strings
from ..common.label_values import positive_class, read_classes, with_counts


@dataclass(frozen=True)
class LabelledCohort:
    slides: pd.DataFrame
    """The columns are slide_id, patient_id and label, which is "" where it is unknown."""
    label: str | None
    """The name of the label's column."""
    classes: list[str]
    """In the order of the model's outputs."""
    is_order_given: bool
    """Whether the user said which class is positive, by the order of --class-names."""
    excluded: pd.DataFrame
    notes: list[str]
    table_notes: list[str] = field(default_factory=list)
    """How the tables were read."""
    factors: dict[str, Strings] = field(default_factory=dict)
    """The site, scanner and so on of each patient, in the order of their ids."""

    @property
    def has_positive_class(self) -> bool:
        """False for more than two classes, and for two such as LUAD and LUSC, of which neither is a finding."""
        return len(self.classes) == 2 and (self.is_order_given or positive_class(self.classes) is not None)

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
        if self.has_positive_class:
            return f"{text} The positive class is {self.scored_classes[1]!r}."
        if len(self.classes) == 2:
            return f"{text} Neither name marks a positive class, so each class has its own recall (see --class-names)."
        return text


def labelled_slides(cohort: Cohort, column: str | None, classes: list[str] | None) -> tuple[pd.DataFrame, list[str]]:
    """Returns the slide_id, patient_id and label of each slide, sorted by id, and the classes in order."""
    slides = cohort.slides[["slide_id", "patient_id"]].assign(label="")
    if column:
        slides["label"], classes = read_classes(cohort, column, classes)
    return slides.sort_values("slide_id", ignore_index=True), classes or []
