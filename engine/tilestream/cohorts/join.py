"""Joins tables to each other and to slides, and says what became of every row."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .barcodes import read_barcode
from .columns import Joined, Member
from .ids import PATIENT_COLUMNS, SLIDE_COLUMNS, SlideIndex, patient_name, short_name, slide_name
from .settings import CohortSettings
from .tables import column_key, is_missing, is_no_id, read_table


@dataclass(frozen=True)
class Exclusion:
    file: str
    row: int | None
    slide_id: str
    patient_id: str
    reason: str


class Join:
    """`slide_ids` are the slides at hand. Without them, the slides are those that the tables name."""

    def __init__(self, paths: list[Path], slide_ids: list[str] | None, settings: CohortSettings) -> None:
        self.joined = _read(paths, settings)
        self.excluded: list[Exclusion] = []
        self.patient_of: dict[str, str] = {}
        """For every slide whose patient is known, kept or not."""
        self._spelling: dict[str, str] = {}
        by_slide = [each for each in self.joined if each.slide_column]
        by_patient = [each for each in self.joined if not each.slide_column]

        for each in by_patient:
            for row, cell in enumerate(each.table.columns[each.patient_column or ""]):
                if is_no_id(cell):
                    self._exclude_row(each, row, "no patient id")
                else:
                    each.rows[self._patient(cell).casefold()].append(row)
        if slide_ids is None and not by_slide:
            members = [Member("", patient) for patient in self._spelling.values()]
        else:
            slide_ids = _named_slides(by_slide) if slide_ids is None else slide_ids
            self._match_slides(by_slide, SlideIndex(slide_ids))
            members = self._with_patients(slide_ids, by_slide)

        # Tables of one kind add up, as two hospitals' would. A slide needs a row of each kind that was given.
        self.members: list[Member] = []
        for member in members:
            kinds = (("slide", by_slide), ("patient", by_patient))
            if lacking := [
                kind for kind, tables in kinds if tables and not any(each.rows_of(member) for each in tables)
            ]:
                self.exclude(member, f"the {lacking[0]} is in no {lacking[0]} table")
            else:
                self.members.append(member)
        present = {member.patient_id.casefold() for member in members}
        for each in by_patient:
            for row in (row for patient, rows in each.rows.items() if patient not in present for row in rows):
                self._exclude_row(each, row, "the patient has no slide")

    def exclude(self, member: Member, reason: str) -> None:
        """List a member under the first table that has a row for it."""
        holders = sorted((each for each in self.joined if each.rows_of(member)), key=lambda each: not each.slide_column)
        places: list[tuple[str, int | None]] = [
            (str(each.table.path), each.table.lines[row]) for each in holders[:1] for row in each.rows_of(member)
        ]
        self.excluded += [
            Exclusion(*place, member.slide_id, member.patient_id, reason) for place in places or [("", None)]
        ]

    def _exclude_row(self, each: Joined, row: int, reason: str) -> None:
        slide, patient = (
            each.table.columns[key][row] if key else "" for key in (each.slide_column, each.patient_column)
        )
        self.excluded.append(Exclusion(str(each.table.path), each.table.lines[row], slide, patient, reason))

    def _patient(self, cell: str) -> str:
        name = patient_name(cell)
        return self._spelling.setdefault(name.casefold(), name)

    def _match_slides(self, by_slide: list[Joined], index: SlideIndex) -> None:
        for each in by_slide:
            for row, cell in enumerate(each.table.columns[each.slide_column or ""]):
                found = [] if is_no_id(cell) else index.find(slide_name(cell))
                for slide_id in found:
                    each.rows[slide_id].append(row)
                if not found:
                    self._exclude_row(each, row, "no slide id" if is_no_id(cell) else "no such slide")

    def _with_patients(self, slide_ids: list[str], by_slide: list[Joined]) -> list[Member]:
        members, naming = [], [(each, each.patient_column) for each in by_slide if each.patient_column]
        for slide_id in slide_ids:
            cells = [each.table.columns[key][row] for each, key in naming for row in each.rows.get(slide_id, ())]
            stated = {self._patient(cell) for cell in cells if not is_missing(cell) or cell == slide_id}
            in_barcode = read_barcode(slide_id).patient_id
            if in_barcode and (not stated or any(read_barcode(name).patient_id for name in stated)):
                stated.add(self._patient(in_barcode))
            if len(stated) > 1:
                places = " and ".join(
                    each.table.place(key, each.rows[slide_id]) for each, key in naming if slide_id in each.rows
                )
                raise InputError(f"{places}: slide {slide_id} belongs to {' and '.join(sorted(stated))}; keep one")
            # A slide may simply be named after its patient.
            patient = stated.pop() if stated else "" if naming else self._spelling.get(slide_id.casefold(), "")
            if patient:
                self.patient_of[slide_id] = patient
                members.append(Member(slide_id, patient))
            else:
                in_table = not by_slide or any(slide_id in each.rows for each in by_slide)
                self.exclude(
                    Member(slide_id, ""), "its patient is unknown" if in_table else "the slide is in no slide table"
                )
        if not members and not naming and (not by_slide or any(each.rows for each in by_slide)):
            files = " or ".join(str(each.table.path) for each in self.joined)
            raise InputError(
                f"nothing in {files} says which patient a slide is from; add a table of slide_id and patient_id, "
                "or give --patient-column (slide_id, if each slide is another patient's)"
            )
        return members


def _read(paths: list[Path], settings: CohortSettings) -> list[Joined]:
    slide_key, patient_key = (
        column_key(name) if name else None for name in (settings.slide_column, settings.patient_column)
    )
    slide_keys = [
        key for key in (slide_key, *SLIDE_COLUMNS) if key and (key != patient_key or not slide_key or key == slide_key)
    ]
    patient_keys = [key for key in (patient_key, *PATIENT_COLUMNS) if key]
    known = dict.fromkeys([slide_key or "slide_id", patient_keys[0], "case_id", *slide_keys, *patient_keys])
    tables = [read_table(path, known, "name its ids with --slide-column or --patient-column") for path in paths]
    for flag, key in (("--slide-column", slide_key), ("--patient-column", patient_key)):
        if key and not any(key in table.columns for table in tables):
            raise InputError(f"there is no column {key!r} in {' or '.join(map(str, paths))}; check {flag}")
    return [Joined(table, table.first_of(slide_keys), table.first_of(patient_keys)) for table in tables]


def _named_slides(by_slide: list[Joined]) -> list[str]:
    """Each slide once, under its fullest name."""
    cells = (cell for each in by_slide for cell in each.table.columns[each.slide_column or ""])
    names: dict[str, str] = {}
    for name in (slide_name(cell) for cell in cells if not is_no_id(cell)):
        names.setdefault(name.casefold(), name)
    abbreviations = {short_name(name) for folded, name in names.items() if short_name(name) != folded}
    return [name for folded, name in names.items() if folded not in abbreviations]
