"""A column's values as classes, with one for each patient."""

import pandas as pd

from ...cohorts.cohort import Cohort
from ...cohorts.columns import canonical_value
from ...core.errors import InputError
from ..common.label_values import known_values, patient_counts, positive_class, require_clear_classes, with_counts


def labelled_slides(cohort: Cohort, column: str | None, classes: list[str] | None) -> tuple[pd.DataFrame, list[str]]:
    """slide_id, patient_id and label ("" if missing) of each member, and the classes in order."""
    values = known_values(cohort, column, classes or ()) if column else [""] * len(cohort.members)
    found = {_key(name): name for name in values if name}
    names = {_key(name): name for name in classes} if classes else found
    if unknown := sorted(name for key, name in found.items() if key not in names):
        cause = f"{column} has {unknown[0]!r}, which is not among the classes {', '.join(names.values())}"
        cause += f" (it has {with_counts(patient_counts(cohort, values))})"
        raise InputError(f"{cause}; leave it out with --where, or correct the table or --class-names")
    slides = cohort.slides[["slide_id", "patient_id"]].assign(label=[names.get(_key(each), "") for each in values])
    for patient, own in slides[slides.label != ""].drop_duplicates(["patient_id", "label"]).groupby("patient_id"):
        if len(own) > 1:
            both = " and ".join(f"{row.label} on {row.slide_id}" for row in own.itertuples())
            remedy = f"correct the table, or give --where 'patient_id!={patient}'"
            raise InputError(f"patient {patient} has two labels, {both}; {remedy}")
    slides = slides.sort_values("slide_id", ignore_index=True)
    if column and not classes:
        require_clear_classes(column, patient_counts(cohort, values))
    return slides, classes or ordered_classes(list(names.values()))


def ordered_classes(names: list[str]) -> list[str]:
    """By number or alphabet, except that the positive one of two classes comes second."""
    positive = positive_class(names)
    return sorted(names, key=lambda name: (name == positive, isinstance(_key(name), str), _key(name)))


def listed_classes(text: str | None) -> list[str] | None:
    if text is None:
        return None
    names = [name.strip() for name in text.split(",")]
    if len(names) < 2 or not all(names) or len(set(map(_key, names))) < len(names):
        raise InputError(f"--class-names must be two or more different names, such as negative,positive, not {text!r}")
    return names


def require_enough(slides: pd.DataFrame, column: str, classes: list[str], folds: int) -> None:
    patients = slides.drop_duplicates("patient_id").label.value_counts().reindex(classes, fill_value=0)
    if len(classes) < 2:
        raise InputError(
            f"every patient's {column} is {classes[0]!r} or missing; choose a --label with two or more values"
        )
    if (fewest := patients.min()) < folds:
        cause = f"{column} {patients.idxmin()!r} has {fewest} patients, too few for {folds} folds"
        remedy = f"give --folds {fewest}, or leave" if fewest > 2 else "choose another --label, or leave"
        raise InputError(f"{cause}; {remedy} that value out with --where")


def _key(name: str) -> str | float:
    """A dash is a class here, as the table's reader has let it stand."""
    return name if canonical_value(name) == "" else canonical_value(name)
