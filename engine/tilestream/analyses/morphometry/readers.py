"""Compares the model's predictions with human readers' predictions for the same patients."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...cohorts.columns import canonical_value
from ...cohorts.ids import PATIENT_COLUMNS, SLIDE_COLUMNS, SlideIndex, patient_name, slide_name
from ...cohorts.settings import Tables
from ...cohorts.tables import Table, column_key
from ...core.errors import InputError
from ..classify.result import ClassifyResult
from ..common.classification_metrics import performance
from ..common.nuclei.compare import holm, mcnemar_test
from .ratings import PERSON_COLUMNS, is_unsure, read_answer_tables, row_authors, yes_or_no
from .result import READER_METRICS

_ID_COLUMNS = (*PATIENT_COLUMNS, *SLIDE_COLUMNS)
_ANSWER_COLUMNS = ("call", "prediction", "answer")
_TRUTH_AND_MODEL_COLUMNS = ("label", "truth", "ground_truth", "reference", "predicted", "model", "correct")


class _Answer(NamedTuple):
    reader: str
    patient: str
    class_index: int
    column: str
    row: int


def compare_readers(
    tables: Tables, classifier: ClassifyResult, rejected: Collection[str] = ()
) -> tuple[pd.DataFrame, list[str]]:
    """Returns a row for each reader, with their metrics and the model's on the same patients, and notes."""
    test_set = _TestPatients(classifier, rejected)
    by_reader: dict[str, dict[str, int]] = {}
    for table in read_answer_tables(tables, _ID_COLUMNS, "add a header row that names it"):
        for answer in test_set.answers(table):
            earlier = by_reader.setdefault(answer.reader, {})
            if earlier.setdefault(answer.patient, answer.class_index) != answer.class_index:
                place = table.place(answer.column, [answer.row])
                raise InputError(f"{place}: {answer.reader} gives two classes for {answer.patient}; keep one")
    if not by_reader:
        raise InputError("--readers has no prediction for any tested patient; fill in the table")
    rows = pd.DataFrame([{"reader": reader} | test_set.metrics(answers) for reader, answers in by_reader.items()])
    return rows.assign(p_holm=holm(rows.p)), test_set.notes


class _TestPatients:
    """The labelled patients on whom a classifier was tested."""

    def __init__(self, classifier: ClassifyResult, rejected: Collection[str]) -> None:
        self.notes: list[str] = []
        # Sensitivity refers to the second class, but a checkpoint of CLAM's may have the positive class first.
        positive = classifier.metrics.get("positive_class")
        self._classes = sorted(classifier.classes, key=lambda name: name == positive)
        self._choices = " or ".join(self._classes)
        self._label = column_key(classifier.info["label"] or "label")
        patients, slides = classifier.predictions, classifier.slide_predictions
        has_slides = patients.patient_id.isin(slides.patient_id[~slides.slide_id.isin(rejected)])
        self._patients = patients[has_slides & (patients.label != "")].set_index("patient_id")
        self._by_name = {name.casefold(): name for name in self._patients.index}
        self._by_slide = dict(zip(slides.slide_id, slides.patient_id, strict=True))
        self._slides = SlideIndex(self._by_slide)

    def answers(self, table: Table) -> Iterator[_Answer]:
        patients, columns, authors = self._row_patients(table), self._answer_columns(table), row_authors(table)
        for column in columns:
            # The reader is named by the row, or else by the column's title, or else by the file.
            title_is_reader = not table.first_of(PERSON_COLUMNS) and column not in (*_ANSWER_COLUMNS, self._label)
            for row, (cell, patient) in enumerate(zip(table.columns[column], patients, strict=True)):
                class_index = self._class_of(cell)
                if class_index is None and not is_unsure(cell):
                    raise InputError(f"{table.place(column, [row])}: {cell!r} is not a class; write {self._choices}")
                if class_index is not None and patient:
                    reader = table.titles[column] if title_is_reader else authors[row]
                    yield _Answer(reader, patient, class_index, column, row)

    def metrics(self, answers: dict[str, int]) -> dict[str, Any]:
        """`answers` holds one reader's class for each patient."""
        patients = self._patients.loc[list(answers)]
        truth, model = (patients[name].map(self._classes.index).to_numpy(int) for name in ("label", "predicted"))
        reader = np.array(list(answers.values()))
        row: dict[str, Any] = {"patients": len(answers)}
        for who, predicted in (("reader", reader), ("model", model)):
            metrics = performance(np.eye(len(self._classes))[predicted], truth)
            row |= {f"{who}_{name}": float(metrics[name]) for name in READER_METRICS}
        return row | {"p": mcnemar_test(reader == truth, model == truth).p}

    def _class_of(self, cell: str) -> int | None:
        """For classes such as negative and positive, any word for no or yes is accepted."""
        word, names = canonical_value(cell), [canonical_value(name) for name in self._classes]
        if word != "" and word in names:
            return names.index(word)
        meaning, meanings = yes_or_no(cell), [yes_or_no(name) for name in self._classes]
        is_binary = meanings in ([False, True], [True, False])
        return meanings.index(meaning) if is_binary and meaning is not None else None

    def _row_patients(self, table: Table) -> list[str | None]:
        """Returns each row's patient, or None if the model was not tested on them."""
        if column := table.first_of(PATIENT_COLUMNS):
            names = [cell if cell.casefold() in self._by_name else patient_name(cell) for cell in table.columns[column]]
        else:
            found = (self._slides.find(slide_name(cell)) for cell in table.columns[table.first_of(SLIDE_COLUMNS) or ""])
            names = [self._by_slide[slides[0]] if slides else "" for slides in found]
        patients = [self._by_name.get(name.casefold()) for name in names]
        if not any(patients):
            remedy = f"use ids such as {self._patients.index[0]}" if self._by_name else "the classifier has none"
            raise InputError(f"{table.path} names no tested patient with a label; {remedy}")
        if untested := patients.count(None):
            self.notes.append(f"Rows of {table.path.name} that name no tested patient were left out ({untested:,}).")
        return patients

    def _answer_columns(self, table: Table) -> list[str]:
        """Returns the columns in which at least half the answers are classes, except for the truth and the model's."""
        candidates = [key for key in table.columns if key not in (*_ID_COLUMNS, *PERSON_COLUMNS, "")]
        columns = []
        for key in candidates:
            classes = [self._class_of(cell) for cell in table.columns[key] if not is_unsure(cell)]
            if classes and classes.count(None) <= len(classes) / 2 and key not in _TRUTH_AND_MODEL_COLUMNS:
                columns.append(key)
        columns = [key for key in columns if key != self._label] or columns
        if table.first_of(PERSON_COLUMNS) and len(columns) > 1:
            columns = [key for key in columns if key in _ANSWER_COLUMNS]
        if not columns:
            raise InputError(
                f"{table.path} has no column of predictions; "
                f"write {self._choices} in a column named `prediction`, or named after the reader"
            )
        if unused := [table.titles[key] for key in candidates if key not in columns]:
            self.notes.append(f"These columns of {table.path.name} were not read as predictions: {', '.join(unused)}.")
        return columns
