"""The model against readers' calls of the same patients."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...cohorts.columns import canonical_value
from ...cohorts.ids import PATIENT_COLUMNS, SLIDE_COLUMNS, SlideIndex, patient_name, slide_name
from ...cohorts.tables import Table, column_key, read_table
from ...core.errors import InputError
from ...runs.results.reader import Result
from ..common.classification_metrics import performance
from .answers import PERSON_COLUMNS, is_unsure, people, yes_or_no
from .statistics import holm, mcnemar_test

_CALL_COLUMNS = ("call", "prediction", "answer")
_NOT_CALLS = ("label", "truth", "ground_truth", "reference", "predicted", "model", "correct")
_SCORES = ("accuracy", "sensitivity", "specificity")


def compare_readers(paths: list[Path], classifier: Result) -> tuple[pd.DataFrame, list[str]]:
    """A row for each reader, with the model's scores on the patients whom they called; and notes."""
    cases, calls = _Cases(classifier), dict[str, dict[str, int]]()
    for path in paths:
        table = read_table(path, (*PATIENT_COLUMNS, *SLIDE_COLUMNS))
        for reader, patient, call, column, row in cases.calls(table):
            if calls.setdefault(reader, {}).setdefault(patient, call) != call:
                raise InputError(f"{table.place(column, [row])}: {reader} calls {patient} in two ways; keep one")
    if not calls:
        raise InputError(f"{paths[0]} has no call for any tested patient; fill it in")
    rows = pd.DataFrame([{"reader": reader} | cases.scores(own) for reader, own in calls.items()])
    return rows.assign(p_holm=holm(rows.p)), cases.notes


class _Cases:
    def __init__(self, classifier: Result) -> None:
        self.classes: list[str] = classifier.facts["classes"]
        self._choices = " or ".join(self.classes)
        self.label, self.notes = column_key(classifier.facts["label"] or "label"), list[str]()
        patients = classifier.table("patients.csv", ("label", "predicted"))
        self.patients = patients[patients.label != ""].set_index("patient_id")
        self.by_name = {name.casefold(): name for name in self.patients.index}
        slides = classifier.table("predictions.csv")
        self.by_slide = dict(zip(slides.slide_id, slides.patient_id, strict=True))
        self.slides = SlideIndex(self.by_slide)

    def calls(self, table: Table) -> Iterator[tuple[str, str, int, str, int]]:
        """Reader, patient, class, and the column and row where it stands."""
        patients, columns, readers = self._patients(table), self._call_columns(table), people(table)
        for column in columns:
            # Unless rows name their readers, a column does, or failing that the file.
            is_a_name = not table.first_of(PERSON_COLUMNS) and column not in (*_CALL_COLUMNS, self.label)
            for row, cell in enumerate(table.columns[column]):
                if (call := self._class_of(cell)) is None and not is_unsure(cell):
                    raise InputError(f"{table.place(column, [row])}: {cell!r} is no class; write {self._choices}")
                if call is not None and (patient := patients[row]):
                    yield table.titles[column] if is_a_name else readers[row], patient, call, column, row

    def scores(self, calls: dict[str, int]) -> dict[str, Any]:
        own = self.patients.loc[list(calls)]
        truth, model = (own[name].map(self.classes.index).to_numpy(int) for name in ("label", "predicted"))
        reader, row = np.array(list(calls.values())), dict[str, Any](patients=len(calls))
        for who, called in (("reader", reader), ("model", model)):
            scores = performance(np.eye(len(self.classes))[called], truth)
            row |= {f"{who}_{name}": float(scores[name]) for name in _SCORES}
        return row | {"p": mcnemar_test(reader == truth, model == truth).p}

    def _class_of(self, cell: str) -> int | None:
        """Classes such as negative and positive may be called by any words for no and yes."""
        names, answers = [canonical_value(name) for name in self.classes], [yes_or_no(name) for name in self.classes]
        if canonical_value(cell) in set(names) - {""}:
            return names.index(canonical_value(cell))
        is_binary = answers in ([False, True], [True, False])
        return answers.index(yes_or_no(cell)) if is_binary and yes_or_no(cell) is not None else None

    def _patients(self, table: Table) -> list[str | None]:
        """Each row's, if the model was tested on them."""
        if column := table.first_of(PATIENT_COLUMNS):
            names = [cell if cell.casefold() in self.by_name else patient_name(cell) for cell in table.columns[column]]
        else:
            found = (self.slides.find(slide_name(cell)) for cell in table.columns[table.first_of(SLIDE_COLUMNS) or ""])
            names = [self.by_slide[slides[0]] if slides else "" for slides in found]
        patients = [self.by_name.get(name.casefold()) for name in names]
        if not any(patients):
            example = next(iter(self.by_name.values()), "none here")
            raise InputError(f"{table.path} names no tested patient with a label; use their ids ({example})")
        if untested := patients.count(None):
            self.notes.append(f"{untested:,} rows of {table.path.name} name no tested patient, and were left out.")
        return patients

    def _call_columns(self, table: Table) -> list[str]:
        """Those that hold classes in half their cells, other than the truth and the model's."""
        others = [key for key in table.columns if key not in (*PATIENT_COLUMNS, *SLIDE_COLUMNS, *PERSON_COLUMNS, "")]
        answers = {key: [self._class_of(cell) for cell in table.columns[key] if not is_unsure(cell)] for key in others}
        columns = [
            key for key, own in answers.items() if own and own.count(None) <= len(own) / 2 and key not in _NOT_CALLS
        ]
        columns = [key for key in columns if key != self.label] or columns
        if table.first_of(PERSON_COLUMNS) and len(columns) > 1:
            columns = [key for key in columns if key in _CALL_COLUMNS]
        if not columns:
            raise InputError(f"{table.path} has no column of calls; write {self._choices} under `call`, or a name")
        if unused := [table.titles[key] for key in others if key not in columns]:
            self.notes.append(f"These columns of {table.path.name} were not taken as calls: {', '.join(unused)}.")
        return columns
