"""A cohort: patients, their slides, and the columns that describe them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ..core.errors import InputError
from ..core.settings import as_list, errors_name_keywords
from .columns import Columns, Condition, Member, canonical_value
from .ids import NORMAL, SITE_COLUMNS, Barcode, read_barcode
from .join import Exclusion, TableJoin
from .patients import DisjointSets
from .settings import CohortSettings, TableLike, Tables
from .tables import column_key

if TYPE_CHECKING:
    import pandas as pd

FROM_BARCODE = ("site", "sample_type", "preparation")

# Each table may have its own name for the site, so its site column is also stored under this key.
_SITE = "site_in_any_table"
_MOST_EXAMPLES = 3


def load_cohort(tables: Tables, slide_ids: Iterable[str] | None = None, **options: Any) -> Cohort:
    """Merge tables (files or DataFrames) and join them to `slide_ids`, or else to the slides that they name.

    `options` are the fields of `CohortSettings`, such as `where=["age>=50"]` and `include_normal`.
    """
    with errors_name_keywords():
        return Cohort(as_list(tables), None if slide_ids is None else list(slide_ids), CohortSettings(**options))


class Cohort:
    """`load_cohort` makes a cohort. The values of a column are returned in the order of `members`."""

    def __init__(self, tables: Sequence[TableLike], slide_ids: list[str] | None, settings: CohortSettings) -> None:
        self._join = TableJoin(tables, slide_ids, settings)
        self._columns = Columns(self._join.tables)
        self._copies: list[list[Member]] = []
        self.members: list[Member] = self._join.members
        self.exclusions: list[Exclusion] = self._join.excluded
        self.patient_of: dict[str, str] = self._join.patient_of
        self._barcodes = {member.name: _barcode_of(member) for member in self.members}
        site_columns = self._find_site_columns(settings.site_column)
        reasons = self._reasons_to_exclude(settings)
        self.notes: list[str] = self._describe_tables(site_columns) + self._describe_merged_ids()
        """Sentences that say how the tables were read. Every analysis prints them."""
        self.exclude(reasons)

    def ids_of(self, patient_id: str) -> list[str]:
        """A patient's id, and any other ids that were merged into it."""
        return self._join.merged_ids.get(patient_id, [patient_id])

    def has(self, column: str) -> bool:
        return self._columns.has(column)

    def text(self, column: str) -> list[str]:
        """Each member's value, or "" if it has none. `site`, `sample_type` and `preparation` may come from barcodes."""
        key = column_key(column)
        if key in ("slide_id", "patient_id"):
            return [getattr(member, key) for member in self.members]
        if key not in FROM_BARCODE:
            self._refuse_copies_that_differ(column)
            return self._columns.text(column, self.members)
        source = _SITE if key == "site" else column
        stated = self._columns.text(source, self.members) if self.has(source) else [""] * len(self.members)
        coded = [getattr(self._barcodes[member.name], key) for member in self.members]
        return [in_table or in_barcode for in_table, in_barcode in zip(stated, coded, strict=True)]

    def numbers(self, column: str) -> list[float | None]:
        """Each member's value as a number, or None if it has none."""
        self._refuse_copies_that_differ(column)
        return self._columns.numbers(column, self.members)

    def place(self, column: str, members: Sequence[Member]) -> str:
        """The file, column and rows that describe these members, for use in a message."""
        return self._columns.place(column, members)

    def exclude(self, reasons: Sequence[str]) -> None:
        """Drop each member whose reason is not empty. Raises `InputError` if no member is left."""
        for member, reason in zip(self.members, reasons, strict=True):
            if reason:
                self._join.exclude(member, reason)
        self.members = [member for member, reason in zip(self.members, reasons, strict=True) if not reason]
        if not self.members:
            examples = {each.reason: each.slide_id or each.patient_id for each in reversed(self.exclusions)}
            why = "; ".join(
                f"{reason}: {count}, such as {examples[reason]!r}" for reason, count in self.reasons().items()
            )
            raise InputError(
                f"no row of {self._columns.files} is left ({why or 'it has no rows'}); check the ids and --where"
            )

    def merge_copies(self, original_of: Mapping[str, str]) -> None:
        """Keep one slide of each group of copies, and make one patient of all who have a slide in the group.

        Slides that were already excluded count too, because they still show that two patients are one person.
        """
        self._merge_patients_of(original_of)
        groups = defaultdict[str, list[Member]](list)
        for member in sorted(self.members, key=lambda member: member.slide_id):
            groups[original_of.get(member.slide_id, member.name)].append(member)
        self._copies = [group for group in groups.values() if len(group) > 1]
        reasons = {copy: f"a copy of {group[0].slide_id}" for group in self._copies for copy in group[1:]}
        self.exclude([reasons.get(member, "") for member in self.members])

    def reasons(self) -> dict[str, int]:
        """How many rows or slides were left out for each reason, with the commonest reason first."""
        return dict(Counter(each.reason for each in self.exclusions).most_common())

    @property
    def slides(self) -> pd.DataFrame:
        """The slide_id, patient_id, site, sample_type and preparation of each member."""
        import pandas as pd

        return pd.DataFrame({name: self.text(name) for name in ("slide_id", "patient_id", *FROM_BARCODE)})

    @property
    def excluded(self) -> pd.DataFrame:
        """The file, row, slide_id, patient_id and reason of each row or slide that was left out."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self.exclusions), columns=list(Exclusion.__annotations__))

    def sites(self) -> list[set[str]]:
        """The names of each member's site: the one in the tables, and the one in its barcode."""
        stated, coded = self.text("site"), [self._barcodes[member.name].site for member in self.members]
        # A value that all members have, such as "Lung", does not tell sites apart.
        if len(set(stated)) == 1:
            stated = coded
        return [set(names) - {""} for names in zip(stated, coded, strict=True)]

    def _merge_patients_of(self, original_of: Mapping[str, str]) -> None:
        people, examples = DisjointSets[str](), []
        for copy, original in sorted(original_of.items()):
            patients = self.patient_of[original], self.patient_of[copy]
            if people.root(patients[0]) != people.root(patients[1]):
                people.join(patients)
                examples.append(f"{copy} of {patients[1]} is a copy of {original} of {patients[0]}")
        if not examples:
            return
        for patient in sorted(set(self.patient_of.values())):
            if people.root(patient) != patient:
                self._join.merged_ids[people.root(patient)] += self._join.merged_ids.pop(patient)
        self.patient_of.update({slide: people.root(patient) for slide, patient in self.patient_of.items()})
        self.members = [replace(member, patient_id=people.root(member.patient_id)) for member in self.members]
        self.notes.append(f"Patients who have the same slide count as one patient ({_some(examples, '; ')}).")

    def _refuse_copies_that_differ(self, column: str) -> None:
        if not self._copies:
            return
        groups = self._copies
        values = iter(self._columns.text(column, [member for group in groups for member in group]))
        for group in groups:
            member_with = {value: member for member, value in zip(group, values, strict=False) if value}
            if len(member_with) > 1:
                (first_value, first), (second_value, second) = list(member_with.items())[:2]
                raise InputError(
                    f"{self.place(column, [first, second])}: the slides {first.slide_id} and {second.slide_id} are "
                    f"copies of each other, but their {column} is {first_value!r} and {second_value!r}; correct the "
                    "table, or remove the slide that has the wrong name"
                )

    def _find_site_columns(self, named: str | None) -> list[str | None]:
        """Choose the site column of each table, and store it under one key for all tables."""
        if named and named != "barcode":
            self._columns.require(named)
        candidates = [column_key(named)] if named else [key for key in SITE_COLUMNS if key not in self._join.ignored]
        chosen = []
        for table in (each.table for each in self._join.tables):
            keys = [key for key in candidates if key in table.columns]
            # A `site` that is "Lung" in every row must not hide a `hospital` beside it.
            varying = [key for key in keys if len(set(map(canonical_value, set(table.columns[key]))) - {""}) > 1]
            key = table.first_of(varying + keys)
            chosen.append(key)
            if key:
                table.columns[_SITE], table.titles[_SITE] = table.columns[key], table.titles[key]
        return chosen

    def _reasons_to_exclude(self, settings: CohortSettings) -> list[str]:
        reasons = [""] * len(self.members)
        for number, member in enumerate(self.members):
            if not settings.include_normal and self._barcodes[member.name].sample_type in (NORMAL, "control"):
                reasons[number] = "normal tissue (see --include-normal)"
        # Each condition is tested on every member, so that the order of the conditions does not matter.
        for condition in (each for text in as_list(settings.where) for each in Condition.parse(text)):
            if condition.is_numeric:
                passes = condition.holds_for_numbers(self.numbers(condition.column))
            else:
                passes = condition.holds_for_text(self.text(condition.column))
            for number, is_kept in enumerate(passes):
                if not is_kept and not reasons[number]:
                    reasons[number] = f"fails --where {condition.text}"
        return reasons

    def _describe_tables(self, site_columns: list[str | None]) -> list[str]:
        notes, tables = [], self._join.tables
        for each, id_columns, site_column in zip(tables, self._join.id_columns, site_columns, strict=True):
            table, name = each.table, each.table.path.name
            roles: dict[str, list[str | None]] = {
                "slides": [each.slide_column],
                "patients": [column.key for column in id_columns],
                "sites": [site_column],
            }
            used = [
                f"{role} from {' and '.join(repr(table.titles[key]) for key in keys if key)}"
                for role, keys in roles.items()
                if any(keys)
            ]
            header = f" (header in row {table.header_line})" if table.header_line > 1 else ""
            notes.append(f"Columns of {name}{header}: {', '.join(used)}.")
            notes += [
                f"{value!r} in the column {column.title!r} was read as a placeholder, so it identifies nobody."
                for column in id_columns
                for value in column.placeholders[:_MOST_EXAMPLES]
            ]
            if not table.encoding.lower().startswith("utf"):
                notes.append(f"{name} was read as {table.encoding}. If letters look wrong, save it as CSV UTF-8.")
        if self.patient_of and not any(each.slide_column and each.patient_column for each in tables):
            notes.append("Each slide's patient comes from the slide's name.")
        if any(barcode.site for barcode in self._barcodes.values()):
            notes.append("TCGA barcodes give the sites of their slides.")
        elif not any(site_columns):
            notes.append("No column gives sites.")
        return notes

    def _describe_merged_ids(self) -> list[str]:
        patients = sorted({member.patient_id for member in self.members})
        merged = [ids for ids in map(self.ids_of, patients) if len(ids) > 1]
        if not merged:
            return []
        count = "1 patient" if len(merged) == 1 else f"{len(merged):,} patients"
        examples = _some([_some(ids, " = ") for ids in merged], "; ")
        return [
            f"{sum(map(len, merged)):,} ids were merged into {count} because they share another identifier "
            f"({examples}). If a column does not identify people, name it with --ignore-column."
        ]


def _barcode_of(member: Member) -> Barcode:
    barcode = read_barcode(member.slide_id)
    return barcode if barcode.patient_id else read_barcode(member.patient_id)


def _some(examples: list[str], separator: str) -> str:
    return separator.join(examples if len(examples) <= _MOST_EXAMPLES else [*examples[:_MOST_EXAMPLES], "..."])
