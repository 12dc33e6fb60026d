"""Joins tables to each other and to slides, and says what became of every row."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from ..core.errors import InputError
from ..core.settings import as_list
from ..slides.files import without_scene
from .columns import JoinedTable, Member
from .id_columns import IdColumn, Identifier, patient_column
from .ids import PATIENT_COLUMNS, SLIDE_COLUMNS, SlideIndex, normalise_name, short_name, slide_name
from .patients import PatientLinker
from .settings import CohortSettings, TableLike
from .tables import column_key, is_frame, is_no_id, read_table

_TOTALS = ("total", "totals", "sum", "grand total")


@dataclass(frozen=True)
class Exclusion:
    """A row or a slide that was left out, and why."""

    file: str
    row: int | None
    slide_id: str
    patient_id: str
    reason: str


class TableJoin:
    """`slide_ids` are the slides that exist. Without them, the slides are those that the tables name."""

    def __init__(self, sources: Sequence[TableLike], slide_ids: list[str] | None, settings: CohortSettings) -> None:
        self.ignored = set(map(column_key, as_list(settings.ignore_column)))
        """The columns that must not identify patients or sites."""
        self.tables = _read(sources, settings, self.ignored)
        self.excluded: list[Exclusion] = []
        self.patient_of: dict[str, str] = {}
        """The patient of every slide whose patient is known, including slides that are left out."""
        self._patients = PatientLinker(
            [(each.table, each.slide_column, each.patient_column) for each in self.tables], self.ignored
        )
        self.id_columns = self._patients.columns
        """The columns of each table that identify a person."""
        self._with_id_columns = list(zip(self.tables, self.id_columns, strict=True))
        by_slide = [each for each in self.tables if each.slide_column]
        by_patient = [each for each in self.tables if not each.slide_column]

        if slide_ids is None and by_slide:
            slide_ids = _named_slides(by_slide)
        identifiers = self._identify_slides(slide_ids or [])
        self._patient_id, self.merged_ids = self._patients.resolve()
        if slide_ids is None:
            rows = (_identifiers(own, [row]) for each, own in self._with_id_columns for row in _data_rows(each))
            members = [Member("", name) for name in dict.fromkeys(self._patient_id[ids[0]] for ids in rows if ids)]
        else:
            members = self._with_patients(identifiers, by_slide)
        for each, own in self._with_id_columns:
            if not each.slide_column:
                self._match_patients(each, own, members, identifiers)
            self._list_unused_rows(each, own, {member.patient_id for member in members})

        # Tables of one kind are concatenated. A slide needs a row of each kind that was given.
        self.members: list[Member] = []
        for member in members:
            if by_slide and not any(each.rows_of(member) for each in by_slide):
                self.exclude(member, "the slide is in no slide table")
            elif by_patient and not any(each.rows_of(member) for each in by_patient):
                self.exclude(member, "the patient is in no patient table")
            else:
                self.members.append(member)

    def exclude(self, member: Member, reason: str) -> None:
        """List a member under the first table that has a row for it."""
        holders = sorted((each for each in self.tables if each.rows_of(member)), key=lambda each: not each.slide_column)
        places: list[tuple[str, int | None]] = [
            (str(each.table.path), each.table.lines[row]) for each in holders[:1] for row in each.rows_of(member)
        ]
        self.excluded += [
            Exclusion(*place, member.slide_id, member.patient_id, reason) for place in places or [("", None)]
        ]

    def _list_unused_rows(self, each: JoinedTable, columns: list[IdColumn], patients: set[str]) -> None:
        table, data_rows = each.table, _data_rows(each)
        self.excluded += [Exclusion(str(table.path), line, "", "", reason) for line, reason in table.skipped]
        used = {row for rows in each.rows.values() for row in rows}
        for row in (row for row in range(len(table.lines)) if row not in used):
            slide, patient = (
                table.columns[key][row] if key else "" for key in (each.slide_column, each.patient_column)
            )
            if row not in data_rows:
                reason = "a row of totals"
            elif each.slide_column:
                reason = "no slide id" if is_no_id(slide) else "no such slide"
            elif not (stated := _identifiers(columns, [row])):
                reason = "no patient id"
            elif self._patient_id[stated[0]] in patients:
                reason = "the patient's slides have other rows"
            else:
                reason = "the patient has no slide"
            self.excluded.append(Exclusion(str(table.path), table.lines[row], slide, patient, reason))

    def _identify_slides(self, slide_ids: list[str]) -> dict[str, list[Identifier]]:
        """Find each slide's rows in the slide tables, and link all the identifiers that it has."""
        # A scene needs its file's rows, even if the file's largest scene is not among the slides.
        wanted = list(dict.fromkeys([*slide_ids, *map(without_scene, slide_ids)]))
        index, by_slide = SlideIndex(wanted), [(each, own) for each, own in self._with_id_columns if each.slide_column]
        for each, _ in by_slide:
            for row, cell in enumerate(each.table.columns[each.slide_column or ""]):
                if not is_no_id(cell):
                    for slide_id in index.find(slide_name(cell)):
                        each.rows[slide_id].append(row)
        # Where no table gives the patients of slides, a slide may be named after its patient.
        named_after: dict[str, Identifier] = {}
        if not any(each.patient_column for each, _ in by_slide):
            for each, own in self._with_id_columns:
                if not each.slide_column:
                    named_after |= {found.value: found for found in _identifiers(own[:1], _data_rows(each))}

        identifiers, has_own_patient = {}, set()
        for slide_id in wanted:
            holders = [(each, own) for each, own in by_slide if slide_id in each.rows]
            self._refuse_two_patients(slide_id, holders)
            stated = [found for each, own in holders for found in _identifiers(own, each.rows[slide_id])]
            if stated:
                has_own_patient.add(slide_id)
            from_name = self._patients.in_barcode(slide_id) or named_after.get(normalise_name(slide_id))
            identifiers[slide_id] = [*stated, from_name] if from_name else stated
        for slide_id in slide_ids:
            if slide_id not in has_own_patient and without_scene(slide_id) != slide_id:
                identifiers[slide_id] += identifiers[without_scene(slide_id)]
        for own_identifiers in identifiers.values():
            self._patients.link(own_identifiers)

        patient_id = self._patients.resolve()[0]
        for slide_id in slide_ids:
            file_id = without_scene(slide_id)
            if len({patient_id[found] for found in identifiers[slide_id] + identifiers[file_id]}) <= 1:
                for each, _ in by_slide:
                    if file_id in each.rows:
                        each.rows.setdefault(slide_id, each.rows[file_id])
        for file_id in set(wanted) - set(slide_ids):
            for each, _ in by_slide:
                each.rows.pop(file_id, None)
        return {slide_id: identifiers[slide_id] for slide_id in slide_ids}

    def _refuse_two_patients(self, slide_id: str, holders: list[tuple[JoinedTable, list[IdColumn]]]) -> None:
        """A slide may have ids of several kinds, but not two of one kind."""
        naming = [(own[0], each.rows[slide_id]) for each, own in holders if each.patient_column]
        stated = [(column.stem, found) for column, rows in naming for found in _identifiers([column], rows)]
        if in_barcode := self._patients.in_barcode(slide_id):
            stated.append(("barcode", in_barcode))
        for (kind, first), (other_kind, second) in combinations(dict.fromkeys(stated), 2):
            if first.value != second.value and (kind == other_kind or first.scheme == second.scheme):
                places = " and ".join(column.table.place(column.key, rows) for column, rows in naming)
                names = " and ".join(sorted(map(self._patients.spelling, (first, second))))
                raise InputError(f"{places}: slide {slide_id} belongs to {names}; keep one")

    def _match_patients(
        self,
        each: JoinedTable,
        columns: list[IdColumn],
        members: list[Member],
        identifiers: dict[str, list[Identifier]],
    ) -> None:
        """A slide takes the rows that have its own id, such as its case's. Failing that, it takes its patient's."""
        by_identifier, by_patient = defaultdict[Identifier, list[int]](list), defaultdict[str, list[int]](list)
        for row in _data_rows(each):
            if stated := _identifiers(columns, [row]):
                by_identifier[stated[0]].append(row)
                by_patient[self._patient_id[stated[0]]].append(row)
        for member in members:
            own = {row for found in identifiers.get(member.slide_id, ()) for row in by_identifier.get(found, ())}
            each.rows[member.name] = sorted(own) or by_patient.get(member.patient_id, [])

    def _with_patients(self, identifiers: dict[str, list[Identifier]], by_slide: list[JoinedTable]) -> list[Member]:
        members, naming = [], any(each.patient_column for each in by_slide)
        for slide_id, own in identifiers.items():
            if own:
                self.patient_of[slide_id] = self._patient_id[own[0]]
                members.append(Member(slide_id, self.patient_of[slide_id]))
            else:
                in_table = not by_slide or any(slide_id in each.rows for each in by_slide)
                self.exclude(
                    Member(slide_id, ""), "its patient is unknown" if in_table else "the slide is in no slide table"
                )
        if not members and not naming and (not by_slide or any(each.rows for each in by_slide)):
            files = " or ".join(str(each.table.path) for each in self.tables)
            raise InputError(
                f"nothing in {files} says which patient a slide is from; add a table of slide_id and patient_id, "
                "or give --patient-column (slide_id, if each slide is from a different patient)"
            )
        return members


def _read(sources: Sequence[TableLike], settings: CohortSettings, ignored: set[str]) -> list[JoinedTable]:
    if not sources:
        raise InputError("no table was given; give a table of patients or slides")
    slide_key = column_key(settings.slide_column) if settings.slide_column else None
    patient_key = column_key(settings.patient_column) if settings.patient_column else None
    if patient_key in ignored:
        raise InputError(f"--patient-column and --ignore-column both name {patient_key!r}; leave one out")
    slide_keys = [slide_key, *(key for key in SLIDE_COLUMNS if key != patient_key)] if slide_key else SLIDE_COLUMNS
    # The first three are those that an error message suggests.
    known = dict.fromkeys([slide_key or "slide_id", patient_key or "patient_id", "case_id"])
    known |= dict.fromkeys([*slide_keys, *PATIENT_COLUMNS])
    tables = [read_table(each, known, "name its ids with --slide-column or --patient-column") for each in sources]
    for number, source in enumerate(sources):
        if is_frame(source) and len(sources) > 1:
            tables[number] = replace(tables[number], path=Path(f"DataFrame {number + 1}"))

    named = [("--slide-column", slide_key), ("--patient-column", patient_key)]
    for flag, key in named + [("--ignore-column", key) for key in sorted(ignored)]:
        if key and not any(key in table.columns for table in tables):
            files = " or ".join(str(table.path) for table in tables)
            raise InputError(f"there is no column {key!r} in {files}; check {flag}")
    joined = [
        JoinedTable(table, table.first_of(slide_keys), patient_column(table, patient_key, ignored)) for table in tables
    ]
    for each in joined:
        if not each.slide_column and not each.patient_column:
            raise InputError(f"--ignore-column leaves {each.table.path} with no column of ids; give --patient-column")
    return joined


def _identifiers(columns: list[IdColumn], rows: Sequence[int]) -> list[Identifier]:
    return [found for column in columns for row in rows if (found := column.identifier(row))]


def _data_rows(each: JoinedTable) -> range:
    """All rows but a last one that has "Total" in place of an id."""
    table, count = each.table, len(each.table.lines)
    last_ids = [table.columns[key][-1] for key in (each.slide_column, each.patient_column) if key and count]
    ends_with_totals = any(normalise_name(cell).rstrip(":") in _TOTALS for cell in last_ids)
    return range(count - 1 if ends_with_totals else count)


def _named_slides(by_slide: list[JoinedTable]) -> list[str]:
    """Each slide once, under its fullest name."""
    cells = (each.table.columns[each.slide_column or ""][row] for each in by_slide for row in _data_rows(each))
    names: dict[str, str] = {}
    for name in (slide_name(cell) for cell in cells if not is_no_id(cell)):
        names.setdefault(normalise_name(name), name)
    abbreviations = {short_name(name) for folded, name in names.items() if short_name(name) != folded}
    return [name for folded, name in names.items() if folded not in abbreviations]
